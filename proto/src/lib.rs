//! The gRPC contract, generated from `ingest.proto`, and the constants that both ends share.

mod codec;

tonic::include_proto!("gputrace.v1");

pub const VERSION: u32 = 1;
pub const DEFAULT_PORT: u16 = 4780;
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const MAX_OBJECTS: usize = 256;
pub const MAX_OBJECT_BYTES: usize = 128 << 20;
pub const REFUSED_BATCH_KEY: &str = "gputrace-refused-batch";
pub const AUTHORIZATION_KEY: &str = "authorization";

/// Why per-event rows are captured.
pub mod reason {
    pub const WARM_UP: &str = "warm_up";
    pub const ROUTINE: &str = "routine";
    pub const STALL: &str = "stall";
    pub const OOM: &str = "oom";
    pub const DEATH: &str = "death";
    pub const FINDING: &str = "finding";
    pub const END: &str = "end";
}

/// The value of the authorization header for a token.
pub fn bearer(token: &str) -> String {
    format!("Bearer {token}")
}
