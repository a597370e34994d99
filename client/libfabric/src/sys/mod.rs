//! Safe wrappers of the foreign and unchecked interfaces that the provider calls.
#![allow(unsafe_code)]

mod exit;
mod library;
mod lock;
mod preload;
mod raw;

pub use self::exit::register_exit_handler;
pub use self::library::{LoadedLibrary, is_library_loaded};
pub use self::lock::{CallClass, DomainLock};
pub use self::preload::{AllowedPause, get_blocking_call, select_pause, sleep_long};
pub use self::raw::{OwnedBuffer, get_driver};
