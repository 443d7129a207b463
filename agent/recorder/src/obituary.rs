//! How a killed process ended, which only its parent is told. Without it, the rank that was killed
//! cannot be told from those that its launcher stopped a moment later.
//!
//! A recording process leaves a link to its spool among the rings, named by its pid. A parent that
//! reaps a failed child writes the status through that link, if there is one, and removes it.

use std::ffi::CString;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::OnceLock;

use crate::manifest::{End, Manifest};
use crate::{Config, folders, sys};

const LINK_PREFIX: &str = "pid.";
const STATUS: &str = "status";
const PATH_BYTES: usize = 512;
/// `PF_EXITING`, in the flags of `/proc/PID/stat`.
const EXITING: u64 = 4;

static FOLDER: OnceLock<CString> = OnceLock::new();

pub(crate) fn install(config: &Config) {
    if let Ok(folder) = CString::new(folders::rings(config).as_os_str().as_bytes()) {
        FOLDER.get_or_init(|| folder);
    }
}

fn status_of(
    path: &std::ffi::CStr,
    call: unsafe extern "C" fn(*const libc::c_char, *mut libc::stat) -> libc::c_int,
) -> Option<libc::stat> {
    // SAFETY: all zeros is a valid `stat`, and the path is a C string.
    unsafe {
        let mut found = std::mem::zeroed();
        (call(path.as_ptr(), &raw mut found) == 0).then_some(found)
    }
}

/// The link's path, as a C string with room after it. Containers may share the folder and repeat pids.
fn link_of(pid: i32) -> Option<([u8; PATH_BYTES], usize)> {
    let (folder, mut path) = (FOLDER.get()?, [0; PATH_BYTES]);
    let mut rest = &mut path[..PATH_BYTES - STATUS.len() - 2];
    let namespace = status_of(c"/proc/self/ns/pid", libc::stat)?.st_ino;
    rest.write_all(folder.as_bytes()).and_then(|()| write!(rest, "/{LINK_PREFIX}{namespace}.{pid}")).ok()?;
    let length = PATH_BYTES - STATUS.len() - 2 - rest.len();
    Some((path, length))
}

fn link_path(pid: i32) -> Option<PathBuf> {
    link_of(pid).map(|(path, length)| std::ffi::OsStr::from_bytes(&path[..length]).into())
}

/// A link that is there already is from before an `exec`, or from an earlier holder of the pid.
pub(crate) fn invite(manifest: &Manifest) {
    if let Some(link) = link_path(manifest.pid).filter(|_| manifest.ring.is_some()) {
        let _ = fs::remove_file(&link);
        let _ = std::os::unix::fs::symlink(&manifest.spool, link);
    }
}

/// The link of this process's pid, unless a later holder of the pid has taken it.
fn own_link(manifest: &Manifest) -> Option<PathBuf> {
    link_path(manifest.pid).filter(|link| fs::read_link(link).is_ok_and(|spool| spool == manifest.spool))
}

pub(crate) fn withdraw(manifest: &Manifest) {
    own_link(manifest).map(fs::remove_file);
}

pub(crate) fn remove_dangling_links(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for link in entries.filter(|entry| entry.file_name().as_bytes().starts_with(LINK_PREFIX.as_bytes())) {
        if link.path().try_exists().is_ok_and(|exists| !exists) {
            let _ = fs::remove_file(link.path());
        }
    }
}

/// For a parent that has just been given `status` by `wait`. That may be in a signal handler, so this
/// allocates nothing, takes no lock and opens no descriptor.
pub fn note_child(pid: i32, status: i32) {
    let has_failed = libc::WIFSIGNALED(status) || (libc::WIFEXITED(status) && libc::WEXITSTATUS(status) != 0);
    let write = || {
        let is_private = |folder: libc::stat| {
            folder.st_mode & libc::S_IFMT == libc::S_IFDIR
                && folder.st_uid == sys::user_id()
                && folder.st_mode & 0o022 == 0
        };
        status_of(FOLDER.get()?, libc::lstat).filter(|&folder| is_private(folder))?;
        let ((mut path, length), mut text) = (link_of(pid)?, [0u8; 16]);
        write!(&mut text[..15], "{status}").and_then(|()| write!(&mut path[length..], "/{STATUS}")).ok()?;
        // SAFETY: both buffers end in zeros.
        unsafe {
            libc::symlink(text.as_ptr().cast(), path.as_ptr().cast());
            path[length] = 0;
            libc::unlink(path.as_ptr().cast());
        }
        Some(())
    };
    if pid > 0 && has_failed {
        sys::keeping_errno(write);
    }
}

/// Until its parent reaps it, the kernel still shows the status.
fn status_before_reaping(manifest: &Manifest) -> Option<i32> {
    // A pid means this process only where its link still does.
    own_link(manifest)?;
    let stat = fs::read(format!("/proc/{}/stat", manifest.pid)).ok()?;
    let fields: Vec<_> =
        str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split_ascii_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let is_dying = field(9)? & EXITING != 0 && field(22)? == manifest.start_ticks;
    field(52).filter(|&status| is_dying && status != 0)?.try_into().ok()
}

pub(crate) fn read(manifest: &Manifest) -> Option<End> {
    let noted = || fs::read_link(Path::new(&manifest.spool).join(STATUS)).ok()?.to_str()?.parse().ok();
    let status = ExitStatus::from_raw(status_before_reaping(manifest).or_else(noted)?);
    status.code().map(End::Exited).or(status.signal().map(End::Signalled))
}
