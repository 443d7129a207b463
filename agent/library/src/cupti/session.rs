//! The calls that switch our tracing on and off.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gputrace_recorder::{Config, wall_ns};

use super::api::{Callback, Completed, Cupti, Handle, Layer, Requested, Status};
use super::records::kind;
use super::{buffers, callbacks, names};

const ALREADY_SUBSCRIBED: Status = 39;
const PTHREAD_IDS: c_int = 0;
const SYSTEM_THREAD_IDS: c_int = 1;
const THREAD_ID_ATTRIBUTE: c_int = 21;
const RESOURCES: c_int = 3;
/// Above every function id in CUDA 13.
const FUNCTION_IDS: u32 = 1536;
const FIRST_THAT_SHARES: u32 = 130_300;

static RECORDS_CALLS: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn records_calls() -> bool {
    RECORDS_CALLS.load(Relaxed)
}

/// `CUpti_SubscriberParams`.
#[repr(C)]
pub struct SubscriberParams {
    pub size: usize,
    name: *const c_char,
    holders_name: [usize; 2],
    pub allows_others: u8,
    padding: [u8; 7],
}

pub type Clock = unsafe extern "C" fn() -> u64;

/// What another tool has left in CUPTI.
#[derive(Clone, Copy, Default)]
pub struct Leftovers {
    pub is_subscribed: bool,
    pub buffers: Option<(Requested, Completed)>,
    pub clock: Option<Clock>,
}

pub struct Session {
    pub cupti: &'static Cupti,
    /// Without one there are records, but no callbacks.
    subscriber: Option<Handle>,
    pub is_shared: bool,
    kinds: Vec<u32>,
}

extern "C" fn wall_clock() -> u64 {
    wall_ns() as u64
}

// SAFETY, for the blocks below: the signatures are those of `cupti.h`, the pointers are valid for the
// calls, and the callbacks stay valid for ever.
impl Session {
    /// With a line for each thing that CUPTI refused.
    pub fn start(
        cupti: &'static Cupti,
        config: &Config,
        other: Leftovers,
    ) -> Result<(Self, Vec<String>), String> {
        let mut session = Self { cupti, subscriber: None, is_shared: false, kinds: Vec::new() };
        session.subscribe(other)?;
        let mut refusals = Vec::from_iter(session.use_thread_ids(SYSTEM_THREAD_IDS).err());
        if let Err(failure) = session.register(other) {
            session.stop(other);
            return Err(failure);
        }
        let graphs = (!config.wanted.graph_nodes).then_some((kind::GRAPH, "graphs"));
        for (kind, what) in kind::ENABLED.into_iter().chain(graphs) {
            match cupti.check(&format!("Enabling {what}"), session.switch(kind, true)) {
                Ok(()) => session.kinds.push(kind),
                // Then each node is a row, and nothing is missed.
                Err(_) if kind == kind::GRAPH => {}
                Err(refusal) => refusals.push(refusal),
            }
        }
        session.choose_functions(config);
        RECORDS_CALLS.store(session.kinds.contains(&kind::DRIVER), Relaxed);
        Ok((session, refusals))
    }

    fn subscribe(&mut self, other: Leftovers) -> Result<(), String> {
        let (cupti, mut handle) = (self.cupti, Handle::default());
        type Subscribe = unsafe extern "C" fn(*mut Handle, Callback, *mut c_void) -> Status;
        type Share =
            unsafe extern "C" fn(*mut Handle, Callback, *mut c_void, *mut SubscriberParams) -> Status;
        // SAFETY: as above.
        let status = unsafe {
            cupti.required::<Subscribe>(c"cuptiSubscribe")?(
                &raw mut handle,
                callbacks::called,
                ptr::null_mut(),
            )
        };
        if status == ALREADY_SUBSCRIBED {
            let mut wish = SubscriberParams {
                size: size_of::<SubscriberParams>(),
                name: c"gputrace".as_ptr(),
                holders_name: [0; 2],
                allows_others: 1,
                padding: [0; 7],
            };
            // SAFETY: as above.
            self.is_shared = cupti.version >= FIRST_THAT_SHARES
                && unsafe {
                    cupti.required::<Share>(c"cuptiSubscribe_v2").is_ok_and(|share| {
                        share(&raw mut handle, callbacks::called, ptr::null_mut(), &raw mut wish) == 0
                    })
                };
            match (self.is_shared, other.is_subscribed) {
                (true, _) => {}
                (false, true) => return Ok(()),
                (false, false) => {
                    return Err("Another profiler is already subscribed to CUPTI (error 39).".into());
                }
            }
        } else {
            cupti.check("cuptiSubscribe", status)?;
        }
        self.subscriber = Some(handle);
        cupti.read_as(self.sharer());
        Ok(())
    }

    fn sharer(&self) -> Option<Handle> {
        self.subscriber.filter(|_| self.is_shared)
    }

    fn use_thread_ids(&self, mut kind: c_int) -> Result<(), String> {
        type SetAttribute = unsafe extern "C" fn(Handle, c_int, *mut usize, *mut c_int) -> Status;
        // SAFETY: as above.
        let status = unsafe {
            match self.sharer() {
                None => {
                    self.cupti.required::<unsafe extern "C" fn(c_int) -> Status>(c"cuptiSetThreadIdType")?(
                        kind,
                    )
                }
                Some(handle) => self.cupti.required::<SetAttribute>(c"cuptiActivitySetAttribute_v2")?(
                    handle,
                    THREAD_ID_ATTRIBUTE,
                    &mut size_of::<c_int>(),
                    &raw mut kind,
                ),
            }
        };
        self.cupti.check("Choosing thread ids", status)
    }

    fn register(&self, other: Leftovers) -> Result<(), String> {
        type CompletedShared = extern "C" fn(*mut u8, usize, usize, *mut c_void);
        type Register = unsafe extern "C" fn(Handle, Requested, CompletedShared) -> Status;
        extern "C" fn completed(buffer: *mut u8, size: usize, bytes: usize, _: *mut c_void) {
            buffers::completed(ptr::null_mut(), 0, buffer, size, bytes);
        }
        if let Some(handle) = self.sharer() {
            // SAFETY: as above. The request's fourth argument is not needed.
            let status = unsafe {
                self.cupti.required::<Register>(c"cuptiActivityRegisterCallbacks_v2")?(
                    handle,
                    buffers::requested,
                    completed,
                )
            };
            return self.cupti.check("cuptiActivityRegisterCallbacks_v2", status);
        }
        if other.buffers.is_some() {
            // Its buffers go back to it first.
            self.cupti.flush(true)?;
        }
        self.install((buffers::requested, buffers::completed), other.clock.map(|_| wall_clock as Clock))
    }

    fn install(
        &self,
        (requested, completed): (Requested, Completed),
        clock: Option<Clock>,
    ) -> Result<(), String> {
        let cupti = self.cupti;
        // SAFETY: as above.
        unsafe {
            if let Some(clock) = clock {
                let register = cupti.required::<unsafe extern "C" fn(Clock) -> Status>(
                    c"cuptiActivityRegisterTimestampCallback",
                )?;
                cupti.check("Taking the clock back", register(clock))?;
            }
            let register = cupti.required::<unsafe extern "C" fn(Requested, Completed) -> Status>(
                c"cuptiActivityRegisterCallbacks",
            )?;
            cupti.check("cuptiActivityRegisterCallbacks", register(requested, completed))
        }
    }

    fn switch(&self, kind: u32, on: bool) -> Status {
        type Shared = unsafe extern "C" fn(Handle, u32, *mut c_void) -> Status;
        let names = match on {
            true => [c"cuptiActivityEnable", c"cuptiActivityEnable_v2"],
            false => [c"cuptiActivityDisable", c"cuptiActivityDisable_v2"],
        };
        // SAFETY: as above.
        let status = unsafe {
            match self.sharer() {
                None => self
                    .cupti
                    .required::<unsafe extern "C" fn(u32) -> Status>(names[0])
                    .map(|switch| switch(kind)),
                Some(handle) => self
                    .cupti
                    .required::<Shared>(names[1])
                    .map(|switch| switch(handle, kind, ptr::null_mut())),
            }
        };
        status.unwrap_or(Status::MAX)
    }

    /// Asks for callbacks from the calls that are hooked, and saves CUPTI the work of records that would be
    /// thrown away, as it can from CUDA 12.5 on.
    fn choose_functions(&self, config: &Config) {
        type EnableCallback = unsafe extern "C" fn(u32, Handle, c_int, u32) -> Status;
        type Switch = unsafe extern "C" fn(u32, u8) -> Status;
        let cupti = self.cupti;
        let named = |layer, wanted: fn(&str) -> bool| {
            (1..FUNCTION_IDS).filter(move |&id| cupti.function_name(layer, id).is_some_and(wanted))
        };
        // SAFETY: as above.
        unsafe {
            if let (Ok(enable), Some(handle)) =
                (cupti.required::<EnableCallback>(c"cuptiEnableCallback"), self.subscriber)
            {
                named(Layer::Driver, names::needs_correlation)
                    .for_each(|id| _ = enable(1, handle, Layer::Driver as c_int, id));
                let modules = [callbacks::MODULE_LOADED, callbacks::MODULE_UNLOADING];
                modules
                    .into_iter()
                    .filter(|_| config.wanted.code)
                    .for_each(|id| _ = enable(1, handle, RESOURCES, id));
            }
            for (layer, name) in [
                (Layer::Runtime, c"cuptiActivityEnableRuntimeApi"),
                (Layer::Driver, c"cuptiActivityEnableDriverApi"),
            ] {
                if let Some(switch) = cupti.required::<Switch>(name).ok().filter(|_| !self.is_shared) {
                    named(layer, names::is_query).for_each(|id| _ = switch(id, 0));
                }
            }
        }
    }

    /// Takes all our buffers back, and leaves CUPTI as the other tool expects it.
    pub fn stop(self, other: Leftovers) {
        self.kinds.iter().for_each(|&kind| _ = self.switch(kind, false));
        RECORDS_CALLS.store(false, Relaxed);
        if !self.is_shared {
            let _ = self.cupti.flush(true);
            let _ = self.use_thread_ids(PTHREAD_IDS);
            let _ =
                self.install(other.buffers.unwrap_or((buffers::requested, buffers::completed)), other.clock);
        }
        // SAFETY: as above.
        unsafe {
            let unsubscribe =
                self.cupti.required::<unsafe extern "C" fn(Handle) -> Status>(c"cuptiUnsubscribe");
            self.subscriber.zip(unsubscribe.ok()).map(|(handle, unsubscribe)| unsubscribe(handle));
        }
    }
}
