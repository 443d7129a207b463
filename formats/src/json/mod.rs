//! JSON as profilers write it: too large to hold, often cut off, and with names that were never
//! escaped. General parsers refuse all three, and read times through floating point.

mod damage;
mod node;
mod number;
mod stream;
mod tokens;

pub use node::Node;
pub use stream::Stream;
