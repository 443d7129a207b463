//! Autograd sets its thread's callbacks before each node and restores them after it. PyTorch then rebuilds its lists for
//! every scope, changed or not, and any global callback makes that dearer by over 1% of a step of small operators.
//! So a setting that changes nothing is passed over. PyTorch notices changes to global callbacks by itself.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;

use super::stand_in::real;
use crate::loader::Library;

/// `at::RecordFunctionTLS`.
#[repr(C)]
struct State {
    /// A `std::vector`: its start, its end and the end of its room.
    callbacks: [usize; 3],
    is_enabled: bool,
}

impl State {
    fn has_no_callbacks(&self) -> bool {
        self.callbacks[0] == self.callbacks[1]
    }

    fn is_plainly(&self, other: &Self) -> bool {
        self.has_no_callbacks() && other.has_no_callbacks() && self.is_enabled == other.is_enabled
    }
}

const SETTER: &str = "_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE\0";

static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static GETTER: OnceLock<unsafe extern "C-unwind" fn() -> *const State> = OnceLock::new();

/// # Safety
/// `torch` is a version whose state is a `State`.
pub unsafe fn pass_over_needless_settings(torch: Library) {
    // SAFETY: its header states the signature.
    if let Some(getter) = unsafe { torch.function(c"_ZN2at24get_record_function_tls_Ev") } {
        _ = GETTER.set(getter);
    }
}

/// `at::set_record_function_tls_`.
#[unsafe(export_name = "_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE")]
unsafe extern "C-unwind" fn set(state: *const State) {
    // SAFETY: both are PyTorch's references, which are read only once the layout is known.
    unsafe {
        if !GETTER.get().is_some_and(|current| (*state).is_plainly(&*current())) {
            real(&REAL, SETTER)(state.expose_provenance(), 0, 0, 0, 0);
        }
    }
}

#[test]
fn only_states_with_no_callbacks_and_the_same_switch_are_alike() {
    let state = |callbacks, is_enabled| State { callbacks, is_enabled };
    let (new, emptied, profiling) = ([0, 0, 0], [64, 64, 128], [64, 128, 128]);
    assert!(state(new, true).is_plainly(&state(emptied, true)));
    assert!(state(emptied, false).is_plainly(&state(new, false)));
    assert!(!state(new, true).is_plainly(&state(new, false)));
    for (given, current) in [(profiling, new), (new, profiling), (profiling, profiling)] {
        assert!(!state(given, true).is_plainly(&state(current, true)));
    }
}
