//! Finds the definitions that this library's own symbols hide, and calls them.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The most arguments that any MPI function has.
const MAX_ARGUMENTS: usize = 13;
/// The arguments that every supported architecture passes in registers.
const REGISTER_ARGUMENTS: usize = 6;

/// A function of another library that takes integers and pointers, and returns an `int`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Function(NonZeroUsize);

impl Function {
    /// Calls it. Each argument fills a register or a stack slot, of which a parameter of type `int`
    /// uses the low half.
    ///
    /// # Safety
    /// `arguments` must start with valid arguments for the function.
    #[inline(always)]
    pub unsafe fn call<const N: usize>(self, arguments: [usize; N]) -> c_int {
        type W = usize;
        type Short = unsafe extern "C-unwind" fn(W, W, W, W, W, W) -> c_int;
        type Long = unsafe extern "C-unwind" fn(W, W, W, W, W, W, W, W, W, W, W, W, W) -> c_int;
        let mut padded_arguments = [0; MAX_ARGUMENTS];
        padded_arguments[..N].copy_from_slice(&arguments);
        let [a, b, c, d, e, f, g, h, i, j, k, l, m] = padded_arguments;
        // SAFETY: guaranteed by the caller. The calling convention ignores further arguments.
        unsafe {
            if N <= REGISTER_ARGUMENTS {
                transmute::<usize, Short>(self.0.get())(a, b, c, d, e, f)
            } else {
                transmute::<usize, Long>(self.0.get())(a, b, c, d, e, f, g, h, i, j, k, l, m)
            }
        }
    }

    /// The path of the object that defines it.
    pub fn get_object_path(self) -> Option<CString> {
        find_object_path(self.0.get())
    }
}

/// The definition of a function that the program would use without this library.
pub struct Symbol {
    /// It ends with a NUL.
    name: &'static str,
    /// 0 until it has been found.
    address: AtomicUsize,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    pub fn name(&self) -> &'static str {
        self.name.trim_end_matches('\0')
    }

    #[inline(always)]
    pub fn resolve(&self) -> Option<Function> {
        NonZeroUsize::new(self.address.load(Relaxed)).or_else(|| self.find()).map(Function)
    }

    #[cold]
    fn find(&self) -> Option<NonZeroUsize> {
        let name = CStr::from_bytes_with_nul(self.name.as_bytes()).ok()?;
        let address = look_up(libc::RTLD_NEXT, name).or_else(|| find_in_local_scopes(name))?;
        self.address.store(address.get(), Relaxed);
        Some(address)
    }
}

/// Returns the address at which the program and its libraries see the variable `name`.
pub fn find_variable(name: &CStr) -> Option<usize> {
    // The global scope comes first, as the executable may hold a copy of a library's variable.
    look_up(libc::RTLD_DEFAULT, name).or_else(|| find_in_local_scopes(name)).map(NonZeroUsize::get)
}

/// Whether the process has loaded the library `soname`.
pub fn is_library_loaded(soname: &CStr) -> bool {
    with_loaded_object(soname, |_| Some(())).is_some()
}

/// Whether the process has loaded Trunkline's libfabric provider.
pub fn is_provider_loaded() -> bool {
    list_object_paths().iter().any(|path| path.to_bytes().ends_with(b"/libtrunkline_fi.so"))
}

fn look_up(handle: *mut c_void, name: &CStr) -> Option<NonZeroUsize> {
    // SAFETY: `handle` is open or a pseudo-handle.
    NonZeroUsize::new(unsafe { libc::dlsym(handle, name.as_ptr()) } as usize)
}

/// Searches each loaded object with its dependencies, in the order of loading. That finds a library
/// that was loaded with `RTLD_LOCAL`, and before it a profiler that the same object is linked with.
fn find_in_local_scopes(name: &CStr) -> Option<NonZeroUsize> {
    let own_path = find_object_path(find_in_local_scopes as *const () as usize);
    list_object_paths()
        .iter()
        .filter(|path| !path.is_empty())
        .filter_map(|path| with_loaded_object(path, |handle| look_up(handle, name)))
        .find(|address| find_object_path(address.get()) != own_path)
}

fn with_loaded_object<T>(path: &CStr, action: impl FnOnce(*mut c_void) -> Option<T>) -> Option<T> {
    // SAFETY: `RTLD_NOLOAD` runs no code, and `dlclose` releases only the reference that it adds.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return None;
        }
        let result = action(handle);
        libc::dlclose(handle);
        result
    }
}

fn list_object_paths() -> Vec<CString> {
    unsafe extern "C" fn push_path(
        info: *mut libc::dl_phdr_info,
        _size: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, and the vector below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::new();
    // SAFETY: the callback matches the type of `paths`.
    unsafe { libc::dl_iterate_phdr(Some(push_path), (&raw mut paths).cast()) };
    paths
}

fn find_object_path(address: usize) -> Option<CString> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` does not access `address`, and fills in `info` if it succeeds.
    unsafe {
        (libc::dladdr(address as *const c_void, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname).into())
    }
}
