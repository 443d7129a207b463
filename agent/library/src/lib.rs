//! `libgputrace.so`: the entry points that the loader and the vendors call, with a module a source.
//! A source translates its vendor's events for the recorder and knows nothing of shipping.

mod children;
mod cupti;
mod loader;
mod nvtx;
mod pytorch;
mod startup;
