//! ATB's operators, under `+ops`. Each one, and each node of a graph, is run by a `Runner`.

use std::ffi::{CString, c_int, c_void};
use std::sync::OnceLock;
use std::{ptr, slice};

use gputrace_recorder::{MAX_NAME_BYTES, Source, record_if_running};

use super::{ABSENT, VENDOR};
use crate::interpose::{Home, Hook, pointee, quietly};
use crate::loader::{self, Library, c_bytes};

const INLINE_TENSORS: usize = 65;
const MAX_TENSORS: usize = 256;

static ATB: Home = Home { vendor: &VENDOR, stems: &["libatb"], absent: ABSENT };

static EXECUTE: Hook =
    Hook::new("Execute", "_ZN3atb6Runner7ExecuteERNS_17RunnerVariantPackE\0", &ATB, || {
        [_ZN3atb6Runner7ExecuteERNS_17RunnerVariantPackE as *mut c_void, to_looked_up as *mut c_void]
    });
pub static HOOKS: &[&Hook] = &[&EXECUTE];

/// `atb::Tensor`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tensor {
    dtype_and_format: [i32; 2],
    sizes: [i64; 8],
    rank: usize,
    on_device: usize,
    on_host_and_bytes: [usize; 2],
}

/// `atb::SVector<Tensor>`. A `RunnerVariantPack` begins with two: its inputs and its outputs.
#[repr(C)]
struct Tensors {
    capacity: usize,
    count: usize,
    inline: [Tensor; INLINE_TENSORS],
    apart: *const Tensor,
}

/// A `std::string` of either ABI, which is returned through a hidden pointer as this is.
#[repr(C)]
struct Text {
    bytes: *mut u8,
    length: usize,
    inline: [u8; 16],
}

struct Naming {
    name: unsafe extern "C" fn(usize) -> Text,
    is_old_abi: bool,
    /// The old string's destructor, or `operator delete`.
    release: unsafe extern "C" fn(*mut c_void),
}

impl Naming {
    fn find() -> Option<Self> {
        let library = loader::loaded_copies("libatb").next()?;
        // SAFETY: the mangled names state the signatures.
        let of = |library: Library, name, release, is_old_abi| unsafe {
            Some(Self { name: library.function(name)?, is_old_abi, release: library.function(release)? })
        };
        let found = of(library, c"_ZNK3atb6Runner16GetOperationNameB5cxx11Ev", c"_ZdlPv", false)
            .or_else(|| of(library, c"_ZNK3atb6Runner16GetOperationNameEv", c"_ZNSsD1Ev", true));
        if found.is_none() {
            let why = "This ATB does not name its operators, so they are not recorded.";
            record_if_running(Source::Atb, |writer| writer.unavailable(why));
        }
        found
    }

    /// # Safety
    /// `runner` is live.
    unsafe fn name_of(&self, runner: usize) -> Option<CString> {
        // SAFETY: by the caller's promise. A short string of the new ABI points into the slot on the stack in which it
        // was returned, and may have been moved from there.
        unsafe {
            let mut text = (self.name)(runner);
            let is_inline = !self.is_old_abi && text.bytes.addr().abs_diff((&raw const text).addr()) < 1024;
            let start = if is_inline { text.inline.as_ptr() } else { text.bytes };
            let name = c_bytes(start.cast(), MAX_NAME_BYTES).map(CString::new);
            match (self.is_old_abi, is_inline) {
                (true, _) => (self.release)((&raw mut text).cast()),
                (false, false) => (self.release)(text.bytes.cast()),
                (false, true) => {}
            }
            name?.ok()
        }
    }
}

/// `None` if it does not look like one.
unsafe fn tensors<'a>(at: usize) -> Option<&'a [Tensor]> {
    // SAFETY: by the promise to `execute`. Only the first `count` tensors have been set.
    unsafe {
        let [capacity, count] = pointee::<[usize; 2]>(at)?;
        let apart = pointee::<usize>(at + std::mem::offset_of!(Tensors, apart))?;
        let first = if apart == 0 { at + std::mem::offset_of!(Tensors, inline) } else { apart };
        let fits = count <= if apart == 0 { INLINE_TENSORS } else { capacity.min(MAX_TENSORS) };
        fits.then(|| slice::from_raw_parts(ptr::with_exposed_provenance(first), count))
    }
}

unsafe fn attributes(pack: usize) -> Option<String> {
    // SAFETY: by the promise to `execute`.
    let (inputs, outputs) = unsafe { (tensors(pack)?, tensors(pack + size_of::<Tensors>())?) };
    let shapes = inputs.iter().map(|tensor| tensor.sizes.get(..tensor.rank)).collect::<Option<Vec<_>>>()?;
    let [reads, writes] = [inputs, outputs].map(|tensors| {
        Vec::from_iter(tensors.iter().map(|tensor| tensor.on_device).filter(|&address| address != 0))
    });
    let whole = format!(r#"{{"shapes":{shapes:?},"reads":{reads:?},"writes":{writes:?}}}"#).replace(' ', "");
    Some(if whole.len() > MAX_NAME_BYTES {
        r#"{"shapes":null,"reads":[],"writes":[],"cut":true}"#.into()
    } else {
        whole
    })
}

/// Its name and its attributes.
type Described = (CString, String);

#[inline(never)]
unsafe extern "C" fn begin(runner: usize, pack: usize) -> *mut Described {
    static NAMING: OnceLock<Option<Naming>> = OnceLock::new();
    let wanted = gputrace_recorder::config().map(|config| &config.wanted).filter(|wanted| wanted.ops);
    let described = wanted.and_then(|wanted| {
        // SAFETY: by the promise to `execute`.
        quietly(|| unsafe {
            let name = NAMING.get_or_init(Naming::find).as_ref()?.name_of(runner)?;
            let described =
                Box::new((name, wanted.shapes.then(|| attributes(pack)).flatten().unwrap_or_default()));
            record_if_running(Source::Atb, |writer| writer.begin_op(runner)).map(|()| described)
        })?
    });
    described.map_or(ptr::null_mut(), Box::into_raw)
}

#[inline(never)]
unsafe extern "C" fn end(runner: usize, described: *mut Described) {
    if !described.is_null() {
        // SAFETY: it came from `begin`.
        let (name, attributes) = *unsafe { Box::from_raw(described) };
        record_if_running(Source::Atb, |writer| writer.end_op(runner, &name, None, attributes.as_bytes()));
    }
}

/// ATB throws through this call and catches further out. So nothing here may have a destructor: running one would
/// take this library's own unwinder, which cannot work on another's state.
///
/// # Safety
/// The arguments are the call's own.
#[inline(always)]
unsafe fn execute(real: *mut c_void, runner: usize, pack: usize) -> c_int {
    type Real = unsafe extern "C-unwind" fn(usize, usize) -> c_int;
    // SAFETY: by the caller's promise, and `real` is null or ATB's.
    unsafe {
        let Some(real) = std::mem::transmute::<*mut c_void, Option<Real>>(real) else { return ABSENT };
        let described = begin(runner, pack);
        let result = real(runner, pack);
        end(runner, described);
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _ZN3atb6Runner7ExecuteERNS_17RunnerVariantPackE(
    runner: usize,
    pack: usize,
) -> c_int {
    // SAFETY: as for ATB's.
    unsafe { execute(EXECUTE.meant(), runner, pack) }
}

unsafe extern "C-unwind" fn to_looked_up(runner: usize, pack: usize) -> c_int {
    // SAFETY: as for ATB's.
    unsafe { execute(EXECUTE.looked_up(), runner, pack) }
}
