//! The C boundary: the functions that libfabric calls, and the objects that it holds.
//!
//! A function in one of libfabric's operation tables has the name of that table's member. Each
//! trusts its arguments as far as libfabric's manual makes the caller responsible for them. The
//! safety comments call that *the API contract*: objects are open and of the right class, pointers
//! are valid for their lengths, and an operation's buffers stay valid until it is complete.
#![allow(unsafe_code)]
#![allow(clippy::too_many_arguments, reason = "libfabric defines the signatures")]

mod arguments;
mod atomic;
mod av;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod info;
mod mr;
mod msg;
mod object;
mod provider;
mod rma;
mod wait;
