//! Rare events, which can afford to describe themselves as JSON.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    Unavailable(String),
    /// A source has stopped for a while, or with a duration has begun again.
    Paused {
        why: String,
        duration_ns: Option<i64>,
    },
    Version {
        library: String,
        version: String,
    },
    /// The source holds events back, so they are lost if the process is killed.
    Buffering,
    /// The program has paused, or resumed.
    Pausing(bool),
    /// An exception has left an engine's work.
    Raised(String),
    Device(Device),
    Group(Group),
    Code(Code),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Device {
    pub index: i32,
    pub physical: Option<i32>,
    pub vendor: String,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub memory_bytes: Option<i64>,
    pub architecture: Option<String>,
    pub compute_units: Option<i32>,
    pub pci_bus_id: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Group {
    pub comm: u64,
    pub name: Option<String>,
    pub size: i32,
    pub group_rank: i32,
    pub members: Option<String>,
    /// Where it is not the source.
    pub backend: Option<String>,
}

/// See `code_objects`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Code {
    pub is_load: bool,
    pub duration_ns: Option<i64>,
    pub sha256: String,
    pub kind: String,
    pub arch: Option<String>,
    pub bytes: i64,
    pub module: i64,
    pub source: String,
    pub device_arch: Option<String>,
    pub cubin_archs: Option<String>,
    pub step: Option<i64>,
}
