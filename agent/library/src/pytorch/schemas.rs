//! The dispatcher names an operator by its schema, whose address stands for the name until an operator is
//! deregistered. Knowing an operator by that saves reading and comparing its name, which is far away in memory.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use gputrace_recorder::Definition;

use super::attach::RecordFunction;
use crate::interpose::quietly;
use crate::loader::Library;
use crate::own_memory::{Checked, Memory, Trusted};

/// Of `RecordFunction::fn_`, whose first word is the address of the name's text or else of a schema. A schema's
/// own first word is the address of that text.
const DESCRIPTION: usize = 160;

/// How many operators have been deregistered.
static EPOCH: AtomicU32 = AtomicU32::new(0);
/// The epoch is being kept, and nothing has contradicted the layout.
static IS_USABLE: AtomicBool = AtomicBool::new(false);

/// What a function is known by. It matches one from `lasting` only if this is the same operator.
///
/// # Safety
/// `function` is live. One of any version is longer than what is read.
#[inline(always)]
pub unsafe fn definition(function: *const RecordFunction) -> Definition {
    // SAFETY: by the caller's promise.
    let address = unsafe { function.byte_add(DESCRIPTION).cast::<usize>().read() };
    Definition { address, epoch: EPOCH.load(Relaxed) }
}

/// The same, if it is a schema's, and so will go on meaning this name.
///
/// # Safety
/// `function` is live, and `name` is its name.
#[inline]
pub unsafe fn lasting(function: *const RecordFunction, name: *const c_char) -> Option<Definition> {
    // SAFETY: by the caller's promise.
    let found = unsafe { definition(function) };
    // SAFETY: as above.
    (found.address != name.addr() && unsafe { is_schema(found.address, name) }).then_some(found)
}

/// # Safety
/// These are a live function's, and differ.
#[cold]
unsafe fn is_schema(address: usize, name: *const c_char) -> bool {
    static IS_CONFIRMED: AtomicBool = AtomicBool::new(false);
    if !IS_USABLE.load(Relaxed) {
        return false;
    }
    let text = match IS_CONFIRMED.load(Relaxed) {
        // SAFETY: the layout is confirmed, and a schema outlives its operator's calls.
        true => unsafe { Trusted::new() }.pointer(address, 0),
        false => quietly(|| Checked.pointer(address, 0)).flatten(),
    };
    let fits = text == Some(name.addr());
    match fits {
        true => IS_CONFIRMED.store(true, Relaxed),
        false => IS_USABLE.store(false, Relaxed),
    }
    fits
}

/// A `c10::OpRegistrationListener`. Its table has two destructors, then what is told of each registration, and of each
/// deregistration before the schema is freed.
#[repr(C)]
struct Listener(&'static [extern "C" fn(); 4]);

static LISTENER: Listener = Listener(&[ignore, ignore, ignore, on_deregistered]);

extern "C" fn ignore() {}

extern "C" fn on_deregistered() {
    EPOCH.fetch_add(1, Relaxed);
}

/// `Dispatcher::addRegistrationListener`. Its result, a `std::function` that would remove the listener, and its
/// `unique_ptr` both go by address.
type Listen = unsafe extern "C" fn(*mut [usize; 8], *mut c_void, *mut Option<&'static Listener>);

/// # Safety
/// `torch` is a version with this `Listener`.
pub unsafe fn listen_for_deregistrations(torch: Library) {
    // SAFETY: their header states the signatures, and the listener is never removed or freed.
    unsafe {
        if let Some(dispatcher) =
                torch.function::<unsafe extern "C" fn() -> *mut c_void>(c"_ZN3c1010Dispatcher13realSingletonEv")
            && let Some(listen) = torch.function::<Listen>(
                c"_ZN3c1010Dispatcher23addRegistrationListenerESt10unique_ptrINS_22OpRegistrationListenerESt14default_deleteIS2_EE",
            )
        {
            listen(MaybeUninit::uninit().as_mut_ptr(), dispatcher(), &mut Some(&LISTENER));
            IS_USABLE.store(true, Relaxed);
        }
    }
}
