//! Seeded jobs with known faults, written to a real store, for measuring the analyses.

mod engine;
mod program;
mod recorder;
mod scenario;
mod trial;

pub use engine::write;
pub use scenario::{Fault, Scenario};
pub use trial::{Rates, Trial, trial};

/// As in the `gputrace` command.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
