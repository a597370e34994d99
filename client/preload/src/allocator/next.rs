//! The definitions that follow this library's in the lookup order.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use libc::{iovec, off_t, pid_t};

pub type ForkHandler = Option<unsafe extern "C" fn()>;

static IS_RESOLVING: AtomicBool = AtomicBool::new(false);

pub fn find_symbol(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is a C string.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

extern "C" fn fail_calloc(_count: usize, _size: usize) -> *mut c_void {
    null_mut()
}

/// Looks all functions up, and returns the one in `target`.
///
/// The process's first allocation does so, before it has a second thread or a pending `dlerror`.
/// Later, `dlsym` would discard that error, and free its text through the hooks.
#[cold]
fn resolve_functions(name: &CStr, target: &AtomicPtr<c_void>) -> *mut c_void {
    // Before version 2.34, glibc's `dlsym` calls `calloc`, and uses a static buffer if that fails.
    if IS_RESOLVING.swap(true, Relaxed) && name == c"calloc" {
        return fail_calloc as *mut c_void;
    }
    for (name, target) in TARGETS {
        let function = find_symbol(name);
        assert!(!function.is_null(), "the C library has no {name:?}");
        target.store(function, Relaxed);
    }
    target.load(Relaxed)
}

/// Defines functions that each make one indirect jump. They work before this library's constructor
/// has run, as other libraries' constructors call them.
macro_rules! define_next {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        static TARGETS: &[(&CStr, &AtomicPtr<c_void>)] = &[$(($symbol, &$name::TARGET)),*];
        $(
            mod $name {
                use super::*;

                pub type Function = unsafe extern "C" fn($($type),*) -> $result;
                pub static TARGET: AtomicPtr<c_void> = AtomicPtr::new(resolve_and_call as *mut c_void);

                unsafe extern "C" fn resolve_and_call($($argument: $type),*) -> $result {
                    let function = resolve_functions($symbol, &TARGET);
                    // SAFETY: the symbol has this signature, and the caller meets its conditions.
                    unsafe { transmute::<*mut c_void, Function>(function)($($argument),*) }
                }
            }

            /// # Safety
            /// As for the C function.
            #[inline(always)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                let function = $name::TARGET.load(Relaxed);
                // SAFETY: the target has this signature, and the caller meets its conditions.
                unsafe { transmute::<*mut c_void, $name::Function>(function)($($argument),*) }
            }
        )*
    };
}

define_next! {
    malloc = c"malloc" (size: usize) -> *mut c_void;
    calloc = c"calloc" (count: usize, size: usize) -> *mut c_void;
    realloc = c"realloc" (pointer: *mut c_void, size: usize) -> *mut c_void;
    free = c"free" (pointer: *mut c_void) -> ();
    memalign = c"memalign" (alignment: usize, size: usize) -> *mut c_void;
    aligned_alloc = c"aligned_alloc" (alignment: usize, size: usize) -> *mut c_void;
    posix_memalign = c"posix_memalign" (result: *mut *mut c_void, alignment: usize, size: usize) -> c_int;
    mmap = c"mmap" (address: *mut c_void, len: usize, protection: c_int, flags: c_int, descriptor: c_int, offset: off_t) -> *mut c_void;
    munmap = c"munmap" (address: *mut c_void, len: usize) -> c_int;
    mremap = c"mremap" (address: *mut c_void, old_len: usize, new_len: usize, flags: c_int, new_address: *mut c_void) -> *mut c_void;
    madvise = c"madvise" (address: *mut c_void, len: usize, advice: c_int) -> c_int;
    register_atfork = c"__register_atfork" (prepare: ForkHandler, parent: ForkHandler, child: ForkHandler, library: *mut c_void) -> c_int;
    process_vm_readv = c"process_vm_readv" (pid: pid_t, local: *const iovec, local_count: usize, remote: *const iovec, remote_count: usize, flags: usize) -> isize;
}

/// Serves the library's own Rust code, which allocates while it holds the locks that the hooks take.
struct NextAllocator;

#[global_allocator]
static GLOBAL_ALLOCATOR: NextAllocator = NextAllocator;

/// The alignment of every allocator's `malloc`, for a size of at least as many bytes.
pub const MALLOC_ALIGNMENT: usize = 16;

// SAFETY: each block comes from the next allocator with the layout's size and alignment.
unsafe impl GlobalAlloc for NextAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a layout's alignment is a power of two.
        unsafe {
            if layout.align() <= MALLOC_ALIGNMENT.min(layout.size()) {
                malloc(layout.size()).cast()
            } else {
                memalign(layout.align(), layout.size()).cast()
            }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`, and the block has the layout's size.
        unsafe {
            if layout.align() <= MALLOC_ALIGNMENT.min(layout.size()) {
                return calloc(1, layout.size()).cast();
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, _layout: Layout) {
        // SAFETY: the block came from the next allocator.
        unsafe { free(block.cast()) }
    }
}
