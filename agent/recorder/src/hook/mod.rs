//! What runs on the application's threads. The usual path takes no lock, allocates nothing and makes
//! no system call. The exception is the ledger of blocks, which has a lock as the allocators do.

mod call_state;
pub mod definitions;
pub mod exit;
mod handles;
mod ledger;
pub mod local;
pub mod objects;
mod optimizers;
pub mod process;
pub mod recorder;
mod steps;
pub mod threads;
pub mod writer;
