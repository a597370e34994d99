//! Tells the allocator of the program's large sends. MPI libraries have a peer read those in place,
//! so neither the provider nor any other hook sees that the sender owns the buffer.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use super::collectives::TypeTable;
use super::library::{Library, TypedBuffer};
use crate::allocator::{self, MIN_BUFFER_BYTES};

/// Fewer elements of the largest predefined datatype are too small to be converted.
pub const MIN_ELEMENT_COUNT: i64 = MIN_BUFFER_BYTES as i64 / 16;

static TYPES: OnceLock<TypeTable> = OnceLock::new();

/// Call it in `MPI_Init`.
pub fn start_sharing(library: &'static Library) {
    TYPES.get_or_init(|| TypeTable::new(library));
}

/// Call it with the arguments of a send, before that starts. It ignores derived datatypes, whose
/// gaps the program may be writing.
#[inline(never)]
pub fn share_send_buffer(address: usize, count: i64, datatype: usize) {
    if let (Some(library), Some(types)) = (Library::get(), TYPES.get())
        && let datatype = library.abi().to_handle(datatype)
        && let Some(len) = types.get_predefined_len(TypedBuffer { address, count, datatype })
    {
        // SAFETY: a program must not write the buffer of a send.
        unsafe { allocator::share_send_buffer(address, len) };
    }
}
