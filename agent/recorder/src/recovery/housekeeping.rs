//! Keeps one user's leftovers on a host bounded, whichever collector they were meant for.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::leftover::{Found, Leftover, Paths};
use crate::lock::{self, Claim};
use crate::{Config, folders};

const EVERY: Duration = Duration::from_secs(60);
/// A ring younger than this is left to its siblings and to `gputrace run`, which knows how it ended.
const SETTLE: Duration = Duration::from_secs(60);
const EXPIRY: Duration = Duration::from_secs(7 * 24 * 3600);
/// Past this many, the oldest are deleted.
const MAX_LEFTOVERS: usize = 1024;
/// Past the first, the oldest lose their per-event rows. Past the second, they keep only their last
/// batch, which counts the loss.
const ROOM_BYTES: [u64; 2] = [2 << 30, 4 << 30];
/// Rings that no spool will take hold memory.
const MAX_STRANDED_RINGS: usize = 8;
const MARKER: &str = "tidied";

fn age(path: &Path) -> Option<Duration> {
    Some(fs::symlink_metadata(path).and_then(|found| found.modified()).ok()?.elapsed().unwrap_or_default())
}

fn newest_first(folder: &Path) -> Vec<(Duration, std::path::PathBuf)> {
    let mut entries: Vec<_> =
        folders::entries(folder).into_iter().filter_map(|(_, path)| Some((age(&path)?, path))).collect();
    entries.sort();
    entries
}

/// Whether it is this process's turn. Most agents find that another has just had it.
fn take_turn(folder: &Path) -> bool {
    let marker = folder.join(MARKER);
    folders::check_private(folder).is_ok() && age(&marker).is_none_or(|age| age >= EVERY) && {
        let _ = fs::remove_file(&marker);
        fs::File::create_new(&marker).is_ok()
    }
}

pub fn housekeeping(config: &Config) {
    let rings = folders::rings(config);
    if take_turn(&rings) {
        tidy_rings(&rings);
        crate::obituary::remove_dangling_links(&rings);
    }
    for root in folders::spools(config).iter().filter(|root| take_turn(root)) {
        tidy_spools(root);
    }
}

/// Claiming a dead ring moves it to its own spool.
fn tidy_rings(folder: &Path) {
    let mut stranded = 0;
    for (age, path) in newest_first(folder).into_iter().filter(|&(age, _)| age >= SETTLE) {
        if folders::is_ring(&path) {
            drop(Leftover::claim(&Paths { ring: Some(path.clone()), spool: None }, None, None));
        }
        if let Ok(Claim::Won(_lock)) = lock::claim(&path) {
            stranded += 1;
            if !folders::is_ring(&path) || age >= EXPIRY || stranded > MAX_STRANDED_RINGS {
                let _ = fs::remove_file(&path);
            }
        }
    }
}

fn size_of_spool(path: &Path) -> u64 {
    let files = fs::read_dir(path).into_iter().flatten().flatten();
    files.filter_map(|file| Some(file.metadata().ok()?.len().max(4096))).sum()
}

fn tidy_spools(root: &Path) {
    let mut used = 0;
    for (position, (age, path)) in newest_first(root).into_iter().enumerate() {
        let expired = age >= EXPIRY || position >= MAX_LEFTOVERS;
        let is_past = |room: u64| used + size_of_spool(&path) > room;
        if expired || is_past(ROOM_BYTES[0]) {
            match Leftover::claim(&Paths { ring: None, spool: Some(path.clone()) }, None, None) {
                Ok(Found::Dead(leftover)) if expired => leftover.remove(),
                Ok(Found::Dead(mut leftover)) => {
                    leftover.spool().shed_all_detail();
                    if is_past(ROOM_BYTES[1]) {
                        leftover.spool().shrink_to(0);
                    }
                    // Its age decides when it expires, and this was no sign of life.
                    let _ =
                        fs::File::open(&path).and_then(|folder| folder.set_modified(SystemTime::now() - age));
                }
                Ok(Found::Nothing) | Err(_) if age >= EXPIRY => drop(fs::remove_dir_all(&path)),
                _ => {}
            }
        }
        used += size_of_spool(&path);
    }
}
