//! How a killed process ended, which only its parent is told. Without it, the rank that was killed
//! cannot be told from those that its launcher stopped a moment later.
//!
//! A recording process leaves a link to its spool among the rings, named by its pid. A parent that
//! reaps a failed child writes the status through that link, if there is one, and removes it. A process
//! that sends SIGKILL writes its own pid there, which tells an engine's shutdown from the kernel's killing.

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
const KILLER: &str = "killer";
const NAME_BYTES: usize = 8;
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
    let mut rest = &mut path[..PATH_BYTES - NAME_BYTES];
    let namespace = status_of(c"/proc/self/ns/pid", libc::stat)?.st_ino;
    rest.write_all(folder.as_bytes()).and_then(|()| write!(rest, "/{LINK_PREFIX}{namespace}.{pid}")).ok()?;
    let length = PATH_BYTES - NAME_BYTES - rest.len();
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

/// Writes a number into a process's spool, and gives the path of its link. This may be in a signal handler, so it
/// allocates nothing, takes no lock and opens no descriptor.
fn write_through_link(pid: i32, name: &str, number: i32) -> Option<[u8; PATH_BYTES]> {
    let is_private = |folder: libc::stat| {
        folder.st_mode & libc::S_IFMT == libc::S_IFDIR
            && folder.st_uid == sys::user_id()
            && folder.st_mode & 0o022 == 0
    };
    status_of(FOLDER.get()?, libc::lstat).filter(|&folder| is_private(folder))?;
    let ((link, length), mut text) = (link_of(pid)?, [0u8; 16]);
    let mut path = link;
    write!(&mut text[..15], "{number}")
        .and_then(|()| write!(&mut path[length..PATH_BYTES - 1], "/{name}"))
        .ok()?;
    // SAFETY: both buffers end in zeros.
    unsafe { libc::symlink(text.as_ptr().cast(), path.as_ptr().cast()) };
    Some(link)
}

fn read_number(manifest: &Manifest, name: &str) -> Option<i32> {
    fs::read_link(Path::new(&manifest.spool).join(name)).ok()?.to_str()?.parse().ok()
}

/// For a parent that has just been given `status` by `wait`.
pub fn note_child(pid: i32, status: i32) {
    let has_failed = libc::WIFSIGNALED(status) || (libc::WIFEXITED(status) && libc::WEXITSTATUS(status) != 0);
    // SAFETY: the path ends in zeros.
    let remove = |link: [u8; PATH_BYTES]| unsafe { libc::unlink(link.as_ptr().cast()) };
    if pid > 0 && has_failed {
        sys::keeping_errno(|| write_through_link(pid, STATUS, status).map(remove));
    }
}

/// For a process that is about to send SIGKILL.
pub fn note_killing(pid: i32) {
    let (own_pid, mut program) = (std::process::id() as i32, [0u8; 32]);
    let write = || {
        // A dead process has no program. Launchers also kill those, which must not hide why they died.
        write!(&mut program[..31], "/proc/{pid}/exe").ok()?;
        // SAFETY: the path ends in a zero, and there is room for the one byte.
        let is_alive = unsafe { libc::readlink(program.as_ptr().cast(), &mut 0, 1) } > 0;
        is_alive.then(|| write_through_link(pid, KILLER, own_pid))
    };
    if pid > 0 {
        sys::keeping_errno(write);
    }
}

pub(crate) fn killer(manifest: &Manifest) -> Option<i32> {
    read_number(manifest, KILLER)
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
    let noted = || read_number(manifest, STATUS);
    let status = ExitStatus::from_raw(status_before_reaping(manifest).or_else(noted)?);
    status.code().map(End::Exited).or(status.signal().map(End::Signalled))
}
