//! Signals, taken by waiting for them. Tokio's handlers would switch on a feature that the agent must
//! not have.

use std::ffi::c_int;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

#[derive(Clone, Copy)]
pub struct Signals {
    set: libc::sigset_t,
    mask_before: libc::sigset_t,
    ignored_children: bool,
}

impl Signals {
    /// Call it before any thread starts, so that all of them inherit the mask.
    pub fn block(signals: &[c_int]) -> Self {
        // SAFETY: all zeros is a valid signal set, and the pointers are valid for the calls.
        unsafe {
            let (mut set, mut mask_before) = std::mem::zeroed();
            libc::sigemptyset(&raw mut set);
            for &signal in signals {
                libc::sigaddset(&raw mut set, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, &raw mut mask_before);
            // While it is ignored, a child leaves no status to wait for.
            let ignored_children = libc::signal(libc::SIGCHLD, libc::SIG_DFL) == libc::SIG_IGN;
            Self { set, mask_before, ignored_children }
        }
    }

    pub fn next(&self) -> c_int {
        loop {
            // SAFETY: the set is valid, and no details are asked for.
            let number = unsafe { libc::sigwaitinfo(&raw const self.set, std::ptr::null_mut()) };
            if number > 0 {
                return number;
            }
        }
    }

    /// Makes the command start with the signal state that this process started with.
    pub fn undo_in(&self, command: &mut Command) {
        let (mask, ignored_children) = (self.mask_before, self.ignored_children);
        // SAFETY: both calls are safe between `fork` and `exec`.
        unsafe {
            command.pre_exec(move || {
                libc::signal(libc::SIGCHLD, if ignored_children { libc::SIG_IGN } else { libc::SIG_DFL });
                libc::pthread_sigmask(libc::SIG_SETMASK, &raw const mask, std::ptr::null_mut());
                io::Result::Ok(())
            });
        }
    }
}

pub fn send(pid: u32, signal: c_int) {
    // SAFETY: it takes only numbers.
    unsafe { libc::kill(pid as libc::pid_t, signal) };
}

pub fn is_in_own_group(pid: u32) -> bool {
    // SAFETY: both take only numbers.
    unsafe { libc::getpgid(pid as libc::pid_t) == libc::getpgrp() }
}

/// Ends this process as its child ended, without a core file of its own.
pub fn die_by(signal: c_int) {
    // SAFETY: all zeros is an empty signal set and a limit of nothing.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &std::mem::zeroed());
        libc::signal(signal, libc::SIG_DFL);
        let mut only = std::mem::zeroed();
        libc::sigaddset(&raw mut only, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, std::ptr::null_mut());
        libc::raise(signal);
    }
}
