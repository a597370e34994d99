//! Ports. A port is the state that one engine keeps for one local endpoint: its command queue,
//! event queue and inbox, and the accesses to its memory that are in flight.

mod absent;
mod fence;
mod polling;
mod rejected;
mod state;
mod submitted;
mod table;

pub(crate) use self::absent::PortLookup;
pub(crate) use self::fence::{Fence, MemoryAccess};
pub(crate) use self::state::Port;
pub(crate) use self::submitted::{MessageList, SubmittedMessages};
pub(crate) use self::table::PortTable;
