//! What runs on the application's threads. The usual path takes no lock, allocates nothing and makes
//! no system call.

pub mod exit;
pub mod local;
pub mod process;
pub mod recorder;
mod steps;
pub mod threads;
pub mod writer;
