//! Where rings and spools lie, and what they are called. Each user has a private folder of each.

use std::fmt;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use uuid::Uuid;

use crate::{Config, sys};

pub const RING_EXTENSION: &str = "ring";
const RINGS: &str = "/dev/shm";
/// The first outlives a reboot.
const SPOOLS: [&str; 2] = ["/var/tmp", "/tmp"];

fn own_folder_in(parent: impl AsRef<Path>) -> PathBuf {
    parent.as_ref().join(format!("gputrace-{}", sys::user_id()))
}

pub fn rings(config: &Config) -> PathBuf {
    own_folder_in(config.rings.as_deref().unwrap_or(Path::new(RINGS)))
}

/// In order of preference. There is always one.
pub fn spools(config: &Config) -> Vec<PathBuf> {
    config
        .spool
        .as_ref()
        .map_or_else(|| SPOOLS.map(own_folder_in).into(), |parent| vec![own_folder_in(parent)])
}

/// The name is predictable, so another user may have put something there first.
pub fn check_private(folder: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(folder)?;
    match found.is_dir() && found.uid() == sys::user_id() && found.mode() & 0o022 == 0 {
        true => Ok(()),
        false => Err(io::Error::other("it is not a folder that only this user can write")),
    }
}

pub fn make_private(folder: &Path) -> io::Result<()> {
    folder.parent().map_or(Ok(()), fs::create_dir_all)?;
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => check_private(folder),
    }
}

/// What a process's ring and spool are both called: enough to pick among them without opening any.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stem {
    pub destination: String,
    pub pid: i32,
    pub process: Uuid,
}

impl Stem {
    pub fn of(path: &Path) -> Option<Self> {
        let mut parts = path.file_stem()?.to_str()?.splitn(3, '-');
        Some(Self {
            destination: parts.next()?.into(),
            pid: parts.next()?.parse().ok()?,
            process: parts.next()?.parse().ok()?,
        })
    }
}

impl fmt::Display for Stem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}-{}", self.destination, self.pid, self.process)
    }
}

/// The rings or spools in a private folder.
pub fn entries(folder: &Path) -> Vec<(Stem, PathBuf)> {
    let listing = check_private(folder).and_then(|()| fs::read_dir(folder));
    let paths = listing.into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter_map(|path| Some((Stem::of(&path)?, path))).collect()
}

pub fn is_ring(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == RING_EXTENSION)
}
