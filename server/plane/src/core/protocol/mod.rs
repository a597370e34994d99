//! The protocols between engines, on top of the job, port, connection and trunk tables: flows of
//! messages, one-sided operations, and the packing and dispatch of frames.

mod atomics;
mod inbound;
mod operation;
mod outbound;
mod outbound_flow;
mod packed;
mod receiver;
pub(crate) mod replay;
mod tables;
mod transmitter;

pub(crate) use self::inbound::InboundFlowTable;
pub(crate) use self::operation::{OperationKind, OperationTable};
pub(crate) use self::outbound::OutboundFlowTable;
pub(crate) use self::receiver::FrameReceiver;
pub(crate) use self::tables::Tables;
pub(crate) use self::transmitter::Transmitter;
