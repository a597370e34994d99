//! Trunks. A trunk is the state between this engine and one node that outlasts any one connection.
//!
//! A trunk whose connection was closed gracefully is *dormant*. It keeps its flows, and reconnects
//! when either side has something to send, or to check that the peer is alive.

mod keepalive;
mod stall;
mod state;
mod table;

pub(crate) use self::table::TrunkTable;
