//! Adapts Open MPI's `ofi` BTL, its transport over libfabric, from inside the process.
//!
//! All versions read the same environment, so only code in the process can tell them apart. Only
//! the series 4.1 and 5.0 are adapted, through structures and functions of Open MPI's interface
//! for components. Any other version runs unchanged, and so does a BTL that has selected another
//! provider.
#![allow(unsafe_code)]

mod backlog;
mod btl;
mod endpoints;
mod fragments;
mod local_windows;
mod mca;
mod mr_mode;
mod polling;
mod pt2pt;

pub use self::backlog::BacklogControl;
pub use self::btl::intercept_btl;
pub use self::endpoints::{record_close, record_enable, record_getinfo, record_open};
pub use self::fragments::{FRAGMENT_GROWTH_BYTES, explain_truncation};
pub use self::mr_mode::needs_key_fallback;
pub use self::polling::{
    get_calls_per_poll, is_caller_yielding, read_unless_repeated, resume_polling,
};
