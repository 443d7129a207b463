//! Being loaded into a program that has begun: by the wheel's `.pth` file, or by a vendor's variable.

use std::ffi::c_void;

use crate::interpose::quietly;
use crate::loader::{self, Library};
use crate::python;

pub const COST: &str = "The agent was not in LD_PRELOAD, so it cannot see functions that are found with dlsym. \
    That costs CUDA's driver hooks (its launches, memory, waits and loaded code), and how a child ended. \
    `gputrace run` preloads it.";

/// Whether the C library comes first, so that its `dlsym` and `wait` are the ones that are called.
pub fn is_late() -> bool {
    let (files, own) = (loader::loaded_files(), loader::file_of(is_late as *const c_void));
    let mut before = files.iter().take_while(|&file| Some(file) != own.as_ref());
    before.any(|file| loader::version_of(file, "libc").is_some())
}

/// A program may load a vendor's library only if a search of the whole process finds no such function. With no
/// `dlsym` hook that search finds our export, so the library is loaded when that is called.
pub fn load_for_caller(stems: &[&str]) -> Option<Library> {
    let names = stems.iter().flat_map(|stem| [format!("{stem}.so.1"), format!("{stem}.so")]);
    names.filter(|_| is_late()).find_map(|name| Library::open(name.as_ref()).ok())
}

/// Python calls it as JAX or MindSpore is imported, which the `dlsym` hook would have shown.
#[unsafe(no_mangle)]
extern "C" fn gputrace_adapter_install() {
    quietly(python::adapters::install);
}
