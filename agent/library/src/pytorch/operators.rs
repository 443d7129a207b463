//! ATen's operators and autograd's nodes, under `+ops`.

use std::ffi::CStr;

use gputrace_recorder::{Definition, Source, Writer, record_if_running, record_quickly, running};

use super::attach::{ATTACHED, RecordFunction};
use super::shapes::Inputs;
use super::{record_unless_helper, schemas};

/// # Safety
/// Only PyTorch calls these, with room for the result and a live `RecordFunction`.
pub unsafe extern "C" fn start<T>(
    result: *mut Option<Box<T>>,
    function: *const RecordFunction,
) -> *mut Option<Box<T>> {
    // SAFETY: by the caller's promise.
    unsafe { result.write(None) };
    if !record_quickly(|writer| writer.begin_op_quickly(function.addr())) {
        begin_slowly(function);
    }
    result
}

#[cold]
#[inline(never)]
fn begin_slowly(function: *const RecordFunction) {
    record_unless_helper(Source::Pytorch, |writer| writer.begin_op(function.addr()));
}

pub unsafe extern "C" fn end(function: *const RecordFunction, _: Option<&()>) {
    // SAFETY: by the caller's promise.
    unsafe {
        let end_defined = |writer: &mut Writer| {
            writer.end_defined_op_quickly(Source::Pytorch, function.addr(), schemas::definition(function))
        };
        if !record_quickly(end_defined) {
            end_by_name(function);
        }
    }
}

/// Autograd's nodes have no schema, and so always come here. With C's ABI, `end` can jump to it.
#[inline(never)]
unsafe extern "C" fn end_by_name(function: *const RecordFunction) {
    let Some(attached) = running().and(ATTACHED.get()) else { return };
    // SAFETY: the name is a C string that lives as long as the `RecordFunction`.
    let (name, definition) = unsafe {
        let name = (attached.name_of)(function);
        (CStr::from_ptr(name), schemas::lasting(function, name))
    };
    let is_done = definition.is_none()
        && record_quickly(
            #[inline(always)]
            |writer| writer.end_op_quickly(Source::Pytorch, function.addr(), name.to_bytes()),
        );
    if !is_done {
        end_slowly(function, name, definition);
    }
}

#[cold]
#[inline(never)]
fn end_slowly(function: *const RecordFunction, name: &CStr, definition: Option<Definition>) {
    record_if_running(Source::Pytorch, |writer| writer.end_op(function.addr(), name, definition, &[]));
}

pub unsafe extern "C" fn start_with_shapes(
    result: *mut Option<Box<Inputs>>,
    function: *const RecordFunction,
) -> *mut Option<Box<Inputs>> {
    // SAFETY: by the caller's promise, and this is the start callback.
    unsafe {
        start(result, function);
        if running().is_some_and(|recorder| !recorder.is_paused()) {
            result.write(std::panic::catch_unwind(|| Inputs::of(function)).ok().flatten());
        }
    }
    result
}

pub unsafe extern "C" fn end_with_shapes(function: *const RecordFunction, inputs: Option<&Inputs>) {
    let Some(attached) = ATTACHED.get() else { return };
    record_if_running(Source::Pytorch, |writer| {
        // SAFETY: as in `end_by_name`, and this is the end callback.
        let (name, attrs) = unsafe {
            let name = CStr::from_ptr((attached.name_of)(function));
            (name, inputs.map(|inputs| inputs.attributes(function, name.to_bytes())))
        };
        writer.end_op(function.addr(), name, None, attrs.unwrap_or_default().as_bytes());
    });
}
