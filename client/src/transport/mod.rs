//! Moves messages and bytes between this endpoint and its peers.
//!
//! The protocols see only the [`Transport`] trait. [`Router`] implements it by static dispatch to
//! `shm`, for peers of this node, and `service`, for all others. `direct` takes over the busy ones
//! of those. [`ReceiveQueues`] is the receiving half. It is a separate value, so a message can be answered while it is still in its ring.

mod direct;
mod interface;
mod peer_map;
mod peers;
mod receive;
mod router;
mod service;
mod shm;
mod streams;

pub use self::service::Receipt;
#[cfg(test)]
pub(crate) use self::streams::PayloadStreams;
pub(crate) use self::{
    interface::{Direction, Payload, Transport, WorkCompletion, WorkRequest},
    peer_map::{PeerIndex, PeerMap},
    receive::{MessageSink, PollBudget, ReceiveQueues},
    router::Router,
    service::{PeerEnding, ServiceTransport},
    shm::FastRingSettings,
    streams::{IncomingPayload, OutgoingPayload, PayloadArrival, PayloadCompletion, StreamId},
};
