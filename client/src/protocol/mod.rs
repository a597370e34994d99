//! The protocols between two endpoints, on any [`Transport`](crate::transport::Transport).
//!
//! A small message goes from `send` through `eager` to the transport, and from the transport
//! through `stack/receive` to `matching`. For a large one only an RTS takes that path; then
//! `rendezvous_send` and `rendezvous_recv` move the payload by `bulk` or `shared_copy`.
//!
//! Each component owns its state, and is passed the `context` that all of them share. `stack`
//! composes them and routes the events that they return.

mod array_atomic;
mod bulk;
mod context;
mod deadlock;
mod deferred;
mod eager;
mod flow_control;
mod heap_reads;
mod ids;
mod matching;
mod packed;
mod pattern;
mod push;
mod rendezvous_recv;
mod rendezvous_send;
mod requests;
mod rma;
mod round_robin;
mod send;
mod send_queue;
mod shared_copy;
mod stack;
#[cfg(test)]
mod tests;
mod vectored;
mod windows;
mod wire;

pub(crate) use self::{
    bulk::LocalBuffer,
    context::ProtocolSettings,
    eager::receive_in_place,
    matching::{MessageOrigin, PostedReceives},
    pattern::{Envelope, Pattern},
    requests::{AwaitedPeer, CompletionTarget},
    stack::{ProtocolStack, ReconnectRequest},
};
pub use self::{
    ids::{ClaimId, OperationId, WindowId},
    requests::{AccessKind, Completion, Started, UserData},
    windows::{Handle, WindowAccess},
};
