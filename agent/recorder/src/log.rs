//! Diagnostics, which are off unless `GPUTRACE_LOG` asks for them. Only the shipping thread writes
//! them: its descriptors are its own.

use std::fs::OpenOptions;
use std::io::Write;

use gputrace_schema::printable;

use crate::config::LogTarget;
use crate::sys;

/// For what the user must hear of whatever the log's setting. Call it on an application thread.
pub fn warn(message: &str) {
    sys::write_to_stderr(&format!("gputrace: {}\n", printable(message)));
}

pub fn write(message: std::fmt::Arguments<'_>) {
    let Some(target) = crate::config().and_then(|config| config.log.as_ref()) else { return };
    let line = format!("gputrace[{}]: {}\n", std::process::id(), printable(&message.to_string()));
    match target {
        LogTarget::Stderr => sys::write_to_stderr(&line),
        LogTarget::File(path) => {
            let file = OpenOptions::new().append(true).create(true).open(path);
            let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
        }
    }
}

macro_rules! log {
    ($($argument:tt)+) => { $crate::log::write(format_args!($($argument)+)) };
}

pub(crate) use log;
