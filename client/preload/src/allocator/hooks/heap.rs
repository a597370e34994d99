//! `malloc` and its family. A small block costs a comparison and a jump.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::{preserve_errno, set_errno};
use crate::allocator::allocations::{
    Allocation, insert_allocation, is_tracking, may_be_tracked, remove_allocation,
};
use crate::allocator::arena::lock_arena;
use crate::allocator::next::{self, MALLOC_ALIGNMENT};
use crate::allocator::{MIN_BUFFER_BYTES, spare};

fn record_allocation(pointer: *mut c_void, len: usize) {
    let allocation = Allocation { len, has_block: false };
    if insert_allocation(pointer.addr(), allocation).is_some_and(|earlier| earlier.has_block) {
        // A library that binds `free` directly to glibc has freed the earlier allocation.
        // SAFETY: the program has not seen the new allocation yet.
        let _ = unsafe { lock_arena().restore_allocation(pointer.addr()) };
    }
}

/// Returns a spare allocation, or else the result of `allocate`.
#[inline(never)]
fn allocate_large(
    size: usize,
    alignment: usize,
    is_zeroed: bool,
    allocate: impl Fn() -> *mut c_void,
) -> *mut c_void {
    if !is_tracking() {
        return allocate();
    }
    if alignment.is_power_of_two()
        && spare::may_have_spare(size)
        && let Some(spare) = preserve_errno(|| lock_arena().take_spare(size, alignment))
    {
        insert_allocation(spare.start, Allocation { len: spare.len(), has_block: true });
        let pointer = spare.start as *mut c_void;
        if is_zeroed {
            // SAFETY: the allocation holds `size` bytes, and nobody else has it.
            unsafe { pointer.write_bytes(0, size) };
        }
        return pointer;
    }
    let mut pointer = allocate();
    if pointer.is_null() && preserve_errno(|| lock_arena().free_spares()) {
        pointer = allocate();
    }
    if !pointer.is_null() {
        preserve_errno(|| record_allocation(pointer, size));
    }
    pointer
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc(size: usize) -> *mut c_void {
    #[cold]
    #[inline(never)]
    extern "C" fn malloc_large(size: usize) -> *mut c_void {
        // SAFETY: any size is valid.
        allocate_large(size, MALLOC_ALIGNMENT, false, || unsafe { next::malloc(size) })
    }
    // SAFETY: any size is valid.
    if size < MIN_BUFFER_BYTES { unsafe { next::malloc(size) } } else { malloc_large(size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn calloc(count: usize, element_size: usize) -> *mut c_void {
    // SAFETY: any sizes are valid.
    let allocate = move || unsafe { next::calloc(count, element_size) };
    match count.checked_mul(element_size) {
        Some(size @ MIN_BUFFER_BYTES..) => allocate_large(size, MALLOC_ALIGNMENT, true, allocate),
        _ => allocate(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memalign(alignment: usize, size: usize) -> *mut c_void {
    // SAFETY: it validates its arguments.
    let allocate = move || unsafe { next::memalign(alignment, size) };
    if size < MIN_BUFFER_BYTES {
        allocate()
    } else {
        allocate_large(size, alignment, false, allocate)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aligned_alloc(alignment: usize, size: usize) -> *mut c_void {
    // SAFETY: it validates its arguments.
    let allocate = move || unsafe { next::aligned_alloc(alignment, size) };
    if size < MIN_BUFFER_BYTES {
        allocate()
    } else {
        allocate_large(size, alignment, false, allocate)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(
    result: *mut *mut c_void,
    alignment: usize,
    size: usize,
) -> c_int {
    if size < MIN_BUFFER_BYTES || !alignment.is_power_of_two() || alignment < size_of::<usize>() {
        // SAFETY: guaranteed by the caller.
        return unsafe { next::posix_memalign(result, alignment, size) };
    }
    let pointer = allocate_large(size, alignment, false, || {
        let mut pointer = null_mut();
        // SAFETY: `pointer` is writable. A failure leaves it null.
        unsafe { next::posix_memalign(&raw mut pointer, alignment, size) };
        pointer
    });
    if pointer.is_null() {
        return libc::ENOMEM;
    }
    // SAFETY: guaranteed by the caller.
    unsafe { result.write(pointer) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(pointer: *mut c_void) {
    // SAFETY: guaranteed by the caller.
    unsafe { if may_be_tracked(pointer) { free_large(pointer) } else { next::free(pointer) } }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn free_large(pointer: *mut c_void) {
    // SAFETY: the program has freed the allocation.
    preserve_errno(|| unsafe {
        let has_block = remove_allocation(pointer.addr()).is_some_and(|entry| entry.has_block);
        if !has_block || !lock_arena().retain_allocation(pointer.addr()) {
            next::free(pointer);
        }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(pointer: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: guaranteed by the caller.
    unsafe {
        if size < MIN_BUFFER_BYTES && !may_be_tracked(pointer) || !is_tracking() {
            return next::realloc(pointer, size);
        }
        reallocate_large(pointer, size)
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn reallocate_large(pointer: *mut c_void, size: usize) -> *mut c_void {
    let (address, entry) = (pointer.addr(), remove_allocation(pointer.addr()));
    let keep_entry = || entry.and_then(|entry| insert_allocation(address, entry));
    if let Some(Allocation { len, has_block: true }) = entry {
        if (len / 2..=len).contains(&size) {
            keep_entry();
            return pointer;
        }
        // glibc may move or unmap the pages.
        // SAFETY: the caller owns the allocation.
        if unsafe { lock_arena().restore_allocation(address) }.is_err() {
            keep_entry();
            set_errno(libc::ENOMEM);
            return null_mut();
        }
    }
    // SAFETY: guaranteed by the caller.
    let new_pointer = unsafe { next::realloc(pointer, size) };
    preserve_errno(|| match (new_pointer.is_null(), size) {
        (true, 1..) => drop(keep_entry()),
        (false, MIN_BUFFER_BYTES..) => record_allocation(new_pointer, size),
        _ => {}
    });
    new_pointer
}
