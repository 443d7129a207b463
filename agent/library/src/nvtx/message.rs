//! The three forms in which NVTX gives a name.

use std::borrow::Cow;
use std::ffi::{c_char, c_void};
use std::ptr::NonNull;

use gputrace_recorder::MAX_NAME_BYTES;

use super::registry::Text;
use crate::loader::c_bytes;

/// One more than is kept, so that the recorder can tell that a name was cut.
const READ_LIMIT: usize = MAX_NAME_BYTES + 1;

pub type Wide = u32;

/// `nvtxEventAttributes_t`, versions 1 to 3.
#[repr(C)]
pub struct Attributes {
    version: u16,
    size: u16,
    category_color_and_payload: [u32; 7],
    message_type: i32,
    message: *const c_void,
}

pub trait Message {
    /// The name as UTF-8, or whatever bytes the program gave. It is empty if there is none.
    ///
    /// # Safety
    /// `message` is null or valid as NVTX defines it, and outlives `'a`.
    unsafe fn text<'a>(message: *const Self) -> Cow<'a, [u8]>;

    /// The name, if the message is nothing but a C string.
    #[inline(always)]
    fn c_string(_: *const Self) -> Option<NonNull<c_char>> {
        None
    }
}

impl Message for c_char {
    #[inline(always)]
    fn c_string(message: *const Self) -> Option<NonNull<c_char>> {
        NonNull::new(message.cast_mut())
    }

    #[inline]
    unsafe fn text<'a>(message: *const Self) -> Cow<'a, [u8]> {
        // SAFETY: it is null or a C string.
        unsafe { c_bytes(message, READ_LIMIT) }.unwrap_or_default().into()
    }
}

impl Message for Wide {
    unsafe fn text<'a>(message: *const Self) -> Cow<'a, [u8]> {
        // SAFETY: it is a wide string, and reading stops at its end.
        let unit = |at| Some(unsafe { *message.add(at) }).filter(|&unit| unit != 0);
        let units = (0..if message.is_null() { 0 } else { READ_LIMIT }).map_while(unit);
        units
            .map(|unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect::<String>()
            .into_bytes()
            .into()
    }
}

impl Message for Attributes {
    #[inline]
    unsafe fn text<'a>(message: *const Self) -> Cow<'a, [u8]> {
        // SAFETY: the struct states its size, and `message_type` says what its pointer is. A size
        // of 0 is a program that forgot to set it.
        unsafe {
            if message.is_null() || (1..size_of::<Self>()).contains(&(*message).size.into()) {
                return Cow::default();
            }
            let text = (*message).message;
            match (*message).message_type {
                1 => c_char::text(text.cast()),
                2 => Wide::text(text.cast()),
                3 => text.cast::<Text>().as_ref().map(Text::bytes).unwrap_or_default().into(),
                _ => Cow::default(),
            }
        }
    }
}
