//! The library's foreign interfaces to the process: threads without signals, fork detection,
//! sockets on callers' buffers, and reads of another process's memory.
#![allow(unsafe_code)]

mod fork;
mod process_memory;
mod socket;
mod thread;

pub use self::fork::ProcessMark;
pub(crate) use self::process_memory::{get_heap_token, read_process_memory};
#[cfg(test)]
pub(crate) use self::socket::tests::check_in_child;
pub(crate) use self::socket::{SocketFailure, StreamSocket, WriteParts};
pub use self::thread::LibraryThread;
