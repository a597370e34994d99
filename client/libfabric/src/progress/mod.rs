//! Makes progress on endpoints: in polling calls, in blocking calls and on progress threads.
//!
//! A thread yields or sleeps only outside the domain's lock.

mod idle;
mod poll;
mod sleep;
mod thread;

pub use self::poll::{poll_once, wait_until};
pub use self::thread::{start_progress_threads, stop_progress_thread};
