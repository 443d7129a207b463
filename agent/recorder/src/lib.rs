//! What runs inside a rank between a source and the network.
//!
//! - `hook` runs on the application's threads, and only appends to the `ring`.
//! - `ship` runs on one thread of its own: it seals batches, spools them and sends them.
//! - `recovery` does the same for processes that died, here or from the command line.

pub mod checkup;
mod clock;
mod collector;
mod config;
mod folders;
mod hook;
mod host_metrics;
mod lock;
mod log;
mod loss;
mod manifest;
mod obituary;
pub mod recovery;
mod ring;
mod ship;
mod stack;
mod sys;
mod wanted;

pub use clock::{monotonic_ns, wall_ns};
pub use collector::Collector;
pub use config::{Config, duration as parse_duration, number_and_unit, size as parse_size};
pub use hook::definitions::Definition;
pub use hook::exit::{before_last_batch, is_exiting};
pub use hook::local::{Local, record, record_if_running, record_quickly};
pub use hook::process::{config, install, is_launcher, is_running, may_be_helper};
pub use hook::recorder::{Recorder, running};
pub use hook::threads::spawn;
pub use hook::writer::Writer;
pub use loss::{Loss, Source};
pub use obituary::{note_child, note_killing};
#[doc(hidden)]
pub use ring::fuzz;
pub use ring::note::{Code, Device, Group, Note};
pub use ring::record::{
    Activity, CallBody, CopyBody, Failure, Heap, HookedCallBody, KernelBody, MAX_NAME_BYTES, MemoryBody,
    OperationBody, Queue, SpanKind, UNKNOWN, known,
};
pub use ring::slots::Span;
pub use stack::{Frame, ThreadStack, Threads};
pub use sys::{discreetly, host_memory};
pub use wanted::Wanted;
