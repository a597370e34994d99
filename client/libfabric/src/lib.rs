//! The libfabric provider `trunkline`: reliable datagram endpoints over the client library.
//!
//! Imports go down this list only:
//!
//! | Modules | Responsibility |
//! |---|---|
//! | `ffi` | The functions that libfabric calls. They convert C arguments to Rust types. |
//! | `close`, `progress` | Polling, blocking, progress threads and closing, under the domain's lock |
//! | `domain` | The objects of one domain, and the bindings between them |
//! | `msg`, `rma`, `atomic` | Validate a data transfer call, and start it in the client's driver |
//! | `endpoint` | Tracks operations until they complete, and writes their completions |
//! | `cq`, `counter`, `av`, `mr`, `eq` | The objects that endpoints are bound to |
//! | `bounce`, `name_service`, `wait_signal` | Copies of buffers, addresses by host and port, and `FI_WAIT_FD` |
//! | `workarounds`, `info` | The attributes that `fi_getinfo` returns, and faults of MPI libraries |
//! | `sys`, `channel`, `ids`, `error`, `abi` | System interfaces and shared definitions |
//!
//! Tag matching and the transfer protocols belong to the client's driver.

mod abi;
mod atomic;
mod av;
mod bounce;
mod channel;
mod close;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod error;
mod ffi;
mod ids;
mod info;
mod mr;
mod msg;
mod name_service;
mod progress;
mod rma;
mod sys;
mod wait_signal;
mod workarounds;
