//! Why nothing was taken from a file. Damage that leaves something to save is no error.

pub type Result<T> = std::result::Result<T, Error>;

pub const ACCEPTED: &str = "PyTorch and Chrome traces (JSON), Flight Recorder dumps (pickle or JSON), \
    Nsight Systems exports (SQLite) and rocprofv3 JSON, each plain or in gzip or zstd";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is {0}")]
    OtherKind(String),
    #[error("{0}")]
    PastLimit(String),
    #[error("{0}")]
    Unreadable(String),
    #[error("cannot use a temporary file (TMPDIR says where): {0}")]
    Scratch(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn scratch(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Scratch(cause.into())
    }
}

/// A limit that a reader met travels through `Read` inside an `io::Error`.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Unreadable(error.to_string()))
    }
}
