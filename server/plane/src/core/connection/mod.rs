//! Connections. A connection is the set of lanes that a trunk currently uses, with its send window,
//! ACK state, scheduler, bulk source and bulk target.
//!
//! No state carries over to the trunk's next connection. Flows and operations restart from what
//! their endpoints have not been told yet.

mod ack;
mod congestion;
mod credits;
mod frame;
mod reorder;
mod send;
mod send_queue;
mod send_window;
mod state;
mod table;
mod window_scaler;

pub use self::credits::compute_credit_grant;
pub(crate) use self::frame::{FrameBuilder, MAX_BATCH_MESSAGE_BYTES, OversizedBatch};
pub(crate) use self::send_queue::SendItem;
pub(crate) use self::send_window::SentBatch;
pub(crate) use self::state::{Connection, ConnectionActivity, Liveness};
pub(crate) use self::table::ConnectionTable;
