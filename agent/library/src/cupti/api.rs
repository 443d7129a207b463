//! The CUPTI functions that are used, and the calls that switch tracing on.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use super::records::kind;
use super::{buffers, names};
use crate::loader::{Library, c_bytes};

type Status = c_int;

const SUCCESS: Status = 0;
const NO_MORE_RECORDS: Status = 12;
const ALREADY_SUBSCRIBED: Status = 39;
const FLUSH_FORCED: u32 = 1;
const SYSTEM_THREAD_IDS: c_int = 1;
/// Above every function id in CUDA 13.
const FUNCTION_IDS: u32 = 1536;

/// `CUpti_CallbackDomain`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub enum Layer {
    Driver = 1,
    Runtime = 2,
}

type Callback = extern "C" fn(*mut c_void, c_int, u32, *const c_void);
type Requested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Completed = extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

pub struct Cupti {
    pub version: u32,
    flush_all: unsafe extern "C" fn(u32) -> Status,
    next_record: unsafe extern "C" fn(*const u8, usize, *mut *const u8) -> Status,
    dropped_records: unsafe extern "C" fn(*mut c_void, u32, *mut usize) -> Status,
    callback_name: unsafe extern "C" fn(Layer, u32, *mut *const c_char) -> Status,
    result_string: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
}

pub static CUPTI: OnceLock<Cupti> = OnceLock::new();

/// CUPTI, and a line for each kind of record that it refused.
pub type Started = (&'static Cupti, Vec<String>);

/// # Safety
/// As for `Library::function`.
unsafe fn required<F: Copy>(library: Library, name: &CStr) -> Result<F, String> {
    // SAFETY: by the caller's promise.
    unsafe { library.function(name) }
        .ok_or_else(|| format!("This libcupti lacks {}.", name.to_string_lossy()))
}

/// Subscribing is how one tool keeps others off. No callback is enabled.
extern "C" fn no_callback(_: *mut c_void, _: c_int, _: u32, _: *const c_void) {}

impl Cupti {
    fn load(library: Library) -> Result<Self, String> {
        // SAFETY: these are the signatures of `cupti.h`, and `version` is valid for the call.
        unsafe {
            let mut version = 0;
            let get_version: unsafe extern "C" fn(*mut u32) -> Status =
                required(library, c"cuptiGetVersion")?;
            let status = get_version(&raw mut version);
            if status != SUCCESS {
                return Err(format!("cuptiGetVersion failed with CUPTI error {status}."));
            }
            // CUDA 12 counts from 18. From 13 on, the number is the toolkit's version.
            if !matches!(version, 18..100 | 130_000..140_000) {
                return Err(format!(
                    "CUPTI version {version} is not from CUDA 12 or 13, so its records cannot be read."
                ));
            }
            Ok(Self {
                version,
                flush_all: required(library, c"cuptiActivityFlushAll")?,
                next_record: required(library, c"cuptiActivityGetNextRecord")?,
                dropped_records: required(library, c"cuptiActivityGetNumDroppedRecords")?,
                callback_name: required(library, c"cuptiGetCallbackName")?,
                result_string: required(library, c"cuptiGetResultString")?,
            })
        }
    }

    pub fn start(library: Library) -> Result<Started, String> {
        let loaded = Self::load(library)?;
        let cupti = CUPTI.get_or_init(|| loaded);
        // SAFETY: these are the signatures of `cupti.h`, and the callbacks stay valid for ever.
        unsafe {
            let subscribe: unsafe extern "C" fn(*mut *mut c_void, Callback, *mut c_void) -> Status =
                required(library, c"cuptiSubscribe")?;
            let set_thread_ids: unsafe extern "C" fn(c_int) -> Status =
                required(library, c"cuptiSetThreadIdType")?;
            let register: unsafe extern "C" fn(Requested, Completed) -> Status =
                required(library, c"cuptiActivityRegisterCallbacks")?;
            let enable: unsafe extern "C" fn(u32) -> Status = required(library, c"cuptiActivityEnable")?;

            match subscribe(&mut ptr::null_mut(), no_callback, ptr::null_mut()) {
                ALREADY_SUBSCRIBED => {
                    return Err("Another profiler is already subscribed to CUPTI (error 39).".into());
                }
                status => cupti.check("cuptiSubscribe", status)?,
            }
            let mut refusals =
                Vec::from_iter(cupti.check("cuptiSetThreadIdType", set_thread_ids(SYSTEM_THREAD_IDS)).err());
            cupti
                .check("cuptiActivityRegisterCallbacks", register(buffers::requested, buffers::completed))?;
            for (kind, what) in kind::ENABLED {
                refusals.extend(cupti.check(&format!("Enabling {what}"), enable(kind)).err());
            }
            cupti.silence_queries(library);
            Ok((cupti, refusals))
        }
    }

    /// Saves CUPTI the work of records that would be thrown away. It can from CUDA 12.5 on.
    fn silence_queries(&self, library: Library) {
        let switches = [
            (Layer::Runtime, c"cuptiActivityEnableRuntimeApi"),
            (Layer::Driver, c"cuptiActivityEnableDriverApi"),
        ];
        for (layer, switch) in switches {
            // SAFETY: that is the signature in `cupti_activity.h`.
            let Some(switch) =
                (unsafe { library.function::<unsafe extern "C" fn(u32, u8) -> Status>(switch) })
            else {
                continue;
            };
            for id in
                (1..FUNCTION_IDS).filter(|&id| self.function_name(layer, id).is_some_and(names::is_query))
            {
                // SAFETY: it takes only numbers.
                unsafe { switch(id, 0) };
            }
        }
    }

    fn check(&self, action: &str, status: Status) -> Result<(), String> {
        if status == SUCCESS {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: it leaves `name` null or points it at a static string.
        let name = unsafe {
            (self.result_string)(status, &raw mut name);
            c_bytes(name, 128)
        };
        Err(format!(
            "{action} failed with CUPTI error {status} ({}).",
            String::from_utf8_lossy(name.unwrap_or(b"unknown"))
        ))
    }

    /// Without its version suffix.
    pub fn function_name(&self, layer: Layer, id: u32) -> Option<&'static str> {
        let mut name = ptr::null();
        // SAFETY: on success it points `name` at a static string.
        let name = unsafe {
            ((self.callback_name)(layer, id, &raw mut name) == SUCCESS).then(|| c_bytes(name, 256))??
        };
        str::from_utf8(name).ok().map(names::without_version)
    }

    /// Hands over the buffers whose records are all complete, or with `forced` all of them.
    pub fn flush(&self, forced: bool) -> Result<(), String> {
        // SAFETY: it takes only a number.
        self.check("cuptiActivityFlushAll", unsafe {
            (self.flush_all)(if forced { FLUSH_FORCED } else { 0 })
        })
    }

    /// The count since the last call.
    pub fn dropped(&self) -> Result<u64, String> {
        let mut count = 0;
        // SAFETY: the pointer is valid for the call, and no context means the global queue.
        let status = unsafe { (self.dropped_records)(ptr::null_mut(), 0, &raw mut count) };
        self.check("Counting dropped records", status).map(|()| count as u64)
    }

    /// Visits each record, with all that follows it: only CUPTI knows their sizes.
    pub fn walk<'a>(&self, buffer: &'a [u8], mut visit: impl FnMut(&'a [u8])) -> Result<(), String> {
        let mut record = ptr::null();
        while !buffer.is_empty() {
            // SAFETY: CUPTI filled the buffer, and `record` is null or what the last call left.
            match unsafe { (self.next_record)(buffer.as_ptr(), buffer.len(), &raw mut record) } {
                NO_MORE_RECORDS => break,
                status => self.check("Reading the rest of a buffer", status)?,
            }
            let offset = record.addr().wrapping_sub(buffer.as_ptr().addr());
            visit(buffer.get(offset..).ok_or("CUPTI gave a record outside its buffer.")?);
        }
        Ok(())
    }
}
