//! `libibverbs`, loaded at run time so that the same binary runs where it is not installed.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::abi::*;

macro_rules! define_functions {
    ($($name:ident: fn($($parameter:ty),*) $(-> $result:ty)?;)+) => {
        pub(super) struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)+
        }

        fn load_functions() -> Result<Functions, libloading::Error> {
            // SAFETY: the library is never unloaded, and the signatures are those of `verbs.h`. Symbols
            // are found in the global scope, so that a preloaded library can interpose them.
            unsafe {
                Library::open(Some("libibverbs.so.1"), RTLD_NOW | RTLD_GLOBAL)?.into_raw();
                let scope = Library::this();
                Ok(Functions { $($name: *scope.get(stringify!($name).as_bytes())?,)+ })
            }
        }
    };
}

define_functions! {
    ibv_get_device_list: fn(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list: fn(*mut *mut ibv_device);
    ibv_open_device: fn(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device: fn(*mut ibv_context) -> c_int;
    ibv_query_device: fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port: fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_table: fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_query_pkey: fn(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event: fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event: fn(*mut ibv_async_event);
    ibv_alloc_pd: fn(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd: fn(*mut ibv_pd) -> c_int;
    ibv_reg_mr: fn(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr: fn(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel: fn(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel: fn(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq:
        fn(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq: fn(*mut ibv_cq) -> c_int;
    ibv_get_cq_event: fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events: fn(*mut ibv_cq, c_uint);
    ibv_wc_status_str: fn(u32) -> *const c_char;
    ibv_create_srq: fn(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq: fn(*mut ibv_srq) -> c_int;
    ibv_create_qp: fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp: fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_query_qp: fn(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp: fn(*mut ibv_qp) -> c_int;
}

static FUNCTIONS: LazyLock<Result<Functions, String>> =
    LazyLock::new(|| load_functions().map_err(|error| error.to_string()));

/// Loads the library once. The error is the dynamic linker's message.
pub fn load_library() -> Result<(), String> {
    FUNCTIONS.as_ref().map(drop).map_err(String::clone)
}

/// Panics unless [`load_library`] succeeds.
pub(super) fn get_verbs() -> &'static Functions {
    FUNCTIONS.as_ref().expect("libibverbs is loaded before any device is listed")
}

/// Lets libibverbs free the objects of an adapter that has been removed, which only its environment
/// can ask for. It does nothing once the process has a second thread.
pub fn allow_destruction_after_removal() {
    if std::fs::read_dir("/proc/self/task").is_ok_and(|tasks| tasks.count() == 1) {
        // SAFETY: no other thread can read the environment.
        unsafe { std::env::set_var("RDMAV_ALLOW_DISASSOC_DESTROY", "1") };
    }
}
