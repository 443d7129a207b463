//! Looking at what the process has loaded. `dlopen` and `dlsym` are only called, never wrapped.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// A library that is never closed.
#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

/// Takes the loader's message, so that the application's next `dlerror` does not find it.
fn take_error() -> String {
    // SAFETY: `dlerror` gives null or a C string that is valid until the next call.
    unsafe { c_bytes(libc::dlerror(), 1024) }
        .map(|message| String::from_utf8_lossy(message).into())
        .unwrap_or_default()
}

/// At most `limit` bytes of a C string.
///
/// # Safety
/// `text` is null, or points to a string that ends or is at least `limit` long, and outlives `'a`.
#[inline]
pub unsafe fn c_bytes<'a>(text: *const c_char, limit: usize) -> Option<&'a [u8]> {
    // SAFETY: by the caller's promise.
    (!text.is_null()).then(|| unsafe { std::slice::from_raw_parts(text.cast(), libc::strnlen(text, limit)) })
}

impl Library {
    /// Whatever comes after this library in the search order.
    pub const NEXT: Self = Self(libc::RTLD_NEXT);

    pub fn already_loaded(name: &CStr) -> Option<Self> {
        Self::with_flags(name, libc::RTLD_NOLOAD).ok()
    }

    pub fn open(path: &Path) -> Result<Self, String> {
        Self::with_flags(&CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?, 0)
    }

    fn with_flags(name: &CStr, flags: c_int) -> Result<Self, String> {
        // SAFETY: the name is a C string. The only library that this loads is the vendor's own.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL | flags) };
        if handle.is_null() { Err(take_error()) } else { Ok(Self(handle)) }
    }

    pub fn address(self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open, and the name is a C string.
        NonNull::new(unsafe { libc::dlsym(self.0, name.as_ptr()) }).or_else(|| {
            take_error();
            None
        })
    }

    /// # Safety
    /// `F` is a function pointer with the symbol's true signature.
    pub unsafe fn function<F: Copy>(self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: by the caller's promise.
        self.address(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// The file that holds an address.
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, and the name that it gets lives as long as its library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &raw mut info);
        Some(OsStr::from_bytes(c_bytes(info.dli_fname, libc::PATH_MAX as usize)?).into())
    }
}

pub fn loaded_files() -> Vec<PathBuf> {
    unsafe extern "C" fn collect(info: *mut libc::dl_phdr_info, _: usize, files: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and `files` is the vector below.
        let (name, files) = unsafe {
            (c_bytes((*info).dlpi_name, libc::PATH_MAX as usize), &mut *files.cast::<Vec<PathBuf>>())
        };
        files.extend(name.map(|name| OsStr::from_bytes(name).into()));
        0
    }
    let mut files = Vec::<PathBuf>::new();
    // SAFETY: the callback uses its last argument as the vector that it is.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut files).cast()) };
    files
}
