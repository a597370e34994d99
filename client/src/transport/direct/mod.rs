//! Direct connections: TCP sockets to busy peers of other nodes, which bypass both services.
//!
//! The service decides which pairs have one, and may reset it at any time. A message on a socket has
//! its flow's next sequence number, and stays in the send pool and in a replay log until it is
//! acknowledged, so the trunk can take over at any message.

mod burst;
mod connection;
mod frame;
mod reader;
mod readiness;
mod requests;
mod table;
mod writer;

pub(super) use self::connection::SendOutcome;
pub(crate) use self::table::DirectTransport;
