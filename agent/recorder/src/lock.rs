//! Tells a dead owner from a living one. A pid cannot, since `exec` keeps it.
//!
//! The owner locks a file's first byte, and whoever recovers it locks the second.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

const OWNER: libc::off_t = 0;
const RECOVERER: libc::off_t = 1;

pub enum Claim {
    /// Held until the file is dropped.
    Won(File),
    OwnerAlive,
    /// Someone else is recovering it.
    Taken,
    Missing,
}

/// The lock that is in the way after `command`, or `F_UNLCK`.
fn control(file: &File, command: libc::c_int, byte: libc::off_t) -> io::Result<libc::c_int> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, and the descriptor is open.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn own(file: &File) -> io::Result<()> {
    control(file, libc::F_OFD_SETLK, OWNER).map(drop)
}

pub fn take(file: &File) -> io::Result<()> {
    control(file, libc::F_OFD_SETLK, RECOVERER).map(drop)
}

pub fn claim(path: &Path) -> io::Result<Claim> {
    let file = match OpenOptions::new().read(true).write(true).open(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(Claim::Missing);
        }
        file => file?,
    };
    if control(&file, libc::F_OFD_GETLK, OWNER)? != libc::F_UNLCK {
        return Ok(Claim::OwnerAlive);
    }
    Ok(match take(&file) {
        Err(_) => Claim::Taken,
        // The last holder may have finished and removed it since it was opened.
        Ok(()) if !path.exists() => Claim::Missing,
        Ok(()) => Claim::Won(file),
    })
}
