//! The names of functions and kernels, as users know them.

use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::rc::Rc;

use foldhash::HashMap;
use gputrace_recorder::MAX_NAME_BYTES;

use crate::loader::{Library, c_bytes};

/// Calls that only read or select state. They outnumber all others, and a watchdog that polls with
/// them would make a hung process look busy. Each is a prefix.
#[rustfmt::skip]
const QUERIES: &[&str] = &[
    "__cudaPopCallConfiguration", "__cudaPushCallConfiguration", "cuCtxGet", "cuCtxPopCurrent",
    "cuCtxPushCurrent", "cuCtxSetCurrent", "cuDeviceGet", "cuDevicePrimaryCtxGetState", "cuDriverGetVersion",
    "cuEventQuery", "cuFuncGet", "cuGetProcAddress", "cuInit", "cuKernelGet", "cuPointerGetAttribute", "cuStreamGet",
    "cuStreamIsCapturing", "cuStreamQuery", "cuThreadExchangeStreamCaptureMode", "cudaDeviceGet",
    "cudaDriverGetVersion", "cudaEventQuery", "cudaFuncGet", "cudaGetDevice", "cudaGetDriverEntryPoint",
    "cudaGetLastError", "cudaPeekAtLastError", "cudaPointerGetAttributes", "cudaSetDevice", "cudaStreamGet",
    "cudaStreamIsCapturing", "cudaStreamQuery", "cudaThreadExchangeStreamCaptureMode",
];

const MAX_CACHED_BYTES: usize = 4 << 20;

pub fn is_query(function: &str) -> bool {
    QUERIES.iter().any(|query| function.starts_with(query))
}

/// Whether it launches one kernel.
pub fn is_launch(function: &str) -> bool {
    function.contains("Launch") && !function.contains("Graph") && !function.contains("HostFunc")
}

/// `cudaLaunchKernel_ptsz_v7000` and `cuMemcpyHtoD_v2_ptds` are `cudaLaunchKernel` and `cuMemcpyHtoD`.
pub fn without_version(mut function: &str) -> &str {
    let is_version = |part: &str| part.strip_prefix('v').is_some_and(|digits| digits.parse::<u32>().is_ok());
    while let Some((rest, _)) =
        function.rsplit_once('_').filter(|&(_, last)| is_version(last) || ["ptsz", "ptds"].contains(&last))
    {
        function = rest;
    }
    function
}

type Demangle = unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;

pub struct KernelNames {
    /// libstdc++'s, where it is loaded, so that names are spelled as in `torch.profiler`.
    demangle: Option<Demangle>,
    cache: HashMap<Box<[u8]>, Rc<[u8]>>,
    cached_bytes: usize,
}

impl KernelNames {
    /// Call it on an application thread: it takes the loader's lock.
    pub fn demangler() -> Option<Demangle> {
        // SAFETY: that is the signature in `cxxabi.h`.
        Library::already_loaded(c"libstdc++.so.6")
            .and_then(|library| unsafe { library.function(c"__cxa_demangle") })
    }

    pub fn new(demangle: Option<Demangle>) -> Self {
        Self { demangle, cache: HashMap::default(), cached_bytes: 0 }
    }

    pub fn get(&mut self, mangled: &[u8]) -> Rc<[u8]> {
        if let Some(name) = self.cache.get(mangled) {
            return name.clone();
        }
        if self.cached_bytes > MAX_CACHED_BYTES {
            (self.cache, self.cached_bytes) = (HashMap::default(), 0);
        }
        let demangled = mangled
            .starts_with(b"_Z")
            .then(|| self.by_libstdcxx(mangled).or_else(|| by_ourselves(mangled)))
            .flatten();
        let name = demangled.as_deref().unwrap_or(mangled);
        let name: Rc<[u8]> = name[..name.len().min(MAX_NAME_BYTES + 1)].into();
        self.cached_bytes += mangled.len() + name.len() + 64;
        self.cache.insert(mangled.into(), name.clone());
        name
    }

    fn by_libstdcxx(&self, mangled: &[u8]) -> Option<Vec<u8>> {
        let (demangle, mangled) = (self.demangle?, CString::new(mangled).ok()?);
        // SAFETY: with no buffer given, it returns null or a C string from `malloc`.
        unsafe {
            let demangled = demangle(mangled.as_ptr(), ptr::null_mut(), ptr::null_mut(), &mut 0);
            let name = c_bytes(demangled, MAX_NAME_BYTES + 1).map(Into::into);
            libc::free(demangled.cast());
            name
        }
    }
}

fn by_ourselves(mangled: &[u8]) -> Option<Vec<u8>> {
    Some(cpp_demangle::Symbol::new(mangled).ok()?.demangle().ok()?.into_bytes())
}
