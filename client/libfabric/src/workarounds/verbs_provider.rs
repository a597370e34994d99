//! Skips the slow part of the start of libfabric's `verbs` provider, when that provider is hidden.
//!
//! libfabric initializes its built-in providers after it has loaded this one, even those that
//! `FI_PROVIDER` excludes. `verbs` then searches `/proc/kallsyms` twice for the kernel's support of
//! device memory, which costs each process 0.1 s of CPU time. It gets an empty file instead.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use crate::info::is_only_visible_provider;
use crate::sys::LoadedLibrary;

type OpenFile = unsafe extern "C" fn(*const c_char, *const c_char) -> *mut libc::FILE;

/// Call it from `fi_prov_ini`.
pub fn hide_kernel_symbols() {
    if is_only_visible_provider()
        && let Some(library) = LoadedLibrary::find_by_name(c"libfabric.so.1")
    {
        // SAFETY: the signatures are equal, and the provider is never unloaded.
        unsafe { library.replace_import(c"fopen", open_file as OpenFile as usize) };
    }
}

unsafe extern "C" fn open_file(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    // SAFETY: the arguments are those of `fopen`.
    unsafe {
        let is_hidden = CStr::from_ptr(path) == c"/proc/kallsyms";
        libc::fopen(if is_hidden { c"/dev/null".as_ptr() } else { path }, mode)
    }
}
