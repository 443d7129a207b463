//! Waits for the job and passes signals on to it, once each.

use std::ffi::c_int;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use crate::signals::{self, Signals};

pub const FORWARDED: [c_int; 7] =
    [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM];

/// A scheduler signals a job's processes one by one.
const SPREAD: Duration = Duration::from_millis(30);

/// An idle process in this one's group, with the signals blocked. One that it has pending was sent to
/// the whole group, by a terminal or a scheduler, so the job has had it already. Nothing else tells.
struct Bystander(Child);

impl Bystander {
    fn start() -> Option<Self> {
        let mut cat = Command::new("cat");
        cat.env_remove("LD_PRELOAD").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        cat.spawn().ok().map(Self)
    }

    fn pending(&self) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).ok()?;
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?.trim(), 16).ok()
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn wait(child: &mut Child, signals: &Signals) -> std::io::Result<ExitStatus> {
    let (mut bystander, mut sent_to_all) = (Bystander::start(), 0);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let signal = signals.next();
        if signal == libc::SIGCHLD {
            continue;
        }
        std::thread::sleep(SPREAD);
        if let Some(pending) = bystander.as_ref().and_then(Bystander::pending).filter(|&pending| pending != 0)
        {
            (sent_to_all, bystander) = (sent_to_all | pending, Bystander::start());
        }
        let bit = 1 << (signal - 1);
        if sent_to_all & bit == 0 || !signals::is_in_own_group(child.id()) {
            signals::send(child.id(), signal);
        }
        sent_to_all &= !bit;
    }
}
