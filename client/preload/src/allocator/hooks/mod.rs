//! The C library's functions that the allocator interposes. They stay out of the way until
//! [`initialize`] has found that glibc's allocator is the next one.

mod heap;
mod mapping;

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Once;

use super::next::{self, ForkHandler};
use super::{allocations, fork};
use crate::switches::Switch;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = initialize;

extern "C" fn initialize() {
    static INITIALIZATION: Once = Once::new();
    INITIALIZATION.call_once(|| {
        // Another allocator has ways to free memory that the hooks would miss, such as `sdallocx`.
        let is_glibc = find_next_library(c"malloc")
            .is_some_and(|library| Some(library) == find_next_library(c"gnu_get_libc_version"));
        if is_glibc && !is_hidden() && Switch::Allocator.is_enabled() && fork::register_handlers() {
            allocations::start_tracking();
        }
    });
}

/// Whether an earlier object has an allocator of its own. A tracer that passes calls on to the next
/// `malloc` has no need to define `malloc_usable_size`.
fn is_hidden() -> bool {
    let name = c"malloc_usable_size";
    // SAFETY: `name` is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) != next::find_symbol(name) }
}

/// Returns the base address of the next library that defines `symbol`.
fn find_next_library(symbol: &CStr) -> Option<*mut c_void> {
    let address = next::find_symbol(symbol);
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` does not access `address`, and fills in `info` if it succeeds.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase) }
}

/// `pthread_atfork` calls this. Other libraries' constructors can do so before this library's has run.
#[unsafe(no_mangle)]
unsafe extern "C" fn __register_atfork(
    prepare: ForkHandler,
    parent: ForkHandler,
    child: ForkHandler,
    library: *mut c_void,
) -> c_int {
    initialize();
    // SAFETY: guaranteed by the caller.
    unsafe { next::register_atfork(prepare, parent, child, library) }
}

fn set_errno(code: c_int) {
    // SAFETY: it is the address of this thread's `errno`.
    unsafe { *libc::__errno_location() = code };
}

/// Runs `action`, and then restores `errno`.
fn preserve_errno<T>(action: impl FnOnce() -> T) -> T {
    let code = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
    let result = action();
    set_errno(code);
    result
}
