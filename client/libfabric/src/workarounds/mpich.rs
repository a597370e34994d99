//! Workarounds for MPICH, and for libraries that derive from it, such as Intel MPI.
//!
//! `MPI_Dist_graph_create` has a race. It sizes a buffer with a probe from `MPI_ANY_SOURCE`, and then
//! receives from `MPI_ANY_SOURCE` instead of from the probed rank. Both look at MPICH's shared-memory
//! unexpected queue before libfabric's, but the probe makes progress after looking. So a probe that
//! finds a remote message can move a local one, such as the rank's own, into the queue that the
//! receive searches first. The receive then takes that message, with the other one's length.
//!
//! Each failed probe moves two local messages into that queue. So the provider fails the first
//! peeks for each remote message, and MPICH receives all waiting local messages before it.

use std::ffi::CStr;

use crate::abi::FI_DELIVERY_COMPLETE;
use crate::sys::is_library_loaded;

const LIBRARIES: [&CStr; 3] = [c"libmpi.so.12", c"libmpich.so.12", c"libmpi_abi.so.1"];
/// In MPICH's match bits, the lowest bit of the context id follows 31 bits of tag.
const COLLECTIVE_CONTEXT_BIT: u32 = 1 << 31;
/// `MPIR_TOPO_A_TAG` and `MPIR_TOPO_B_TAG`. No message of the application has these match bits.
const TOPOLOGY_TAGS: [u32; 2] = [COLLECTIVE_CONTEXT_BIT | 26, COLLECTIVE_CONTEXT_BIT | 27];
/// Each local rank sends at most two messages, so this suffices for as many ranks on a node.
const HIDDEN_PEEK_COUNT: u32 = 256;

fn is_mpich_loaded() -> bool {
    LIBRARIES.into_iter().any(is_library_loaded)
}

/// Whether a domain or a fabric closes although it has open objects. `MPI_Finalize` would otherwise
/// abort a program that has not freed a window.
pub fn may_close_busy_objects() -> bool {
    is_mpich_loaded()
}

/// MPICH makes delivery completion its endpoint's default on behalf of RMA, which has it anyway.
/// For a send it would cost a round trip.
pub fn select_default_flags(requested_flags: u64) -> u64 {
    if is_mpich_loaded() { requested_flags & !FI_DELIVERY_COMPLETE } else { requested_flags }
}

/// Decides which successful peeks of an endpoint report `FI_ENOMSG` instead.
pub struct PeekFilter {
    is_mpich: bool,
    hidden_count: u32,
}

impl PeekFilter {
    pub fn new() -> Self {
        Self { is_mpich: is_mpich_loaded(), hidden_count: 0 }
    }

    /// Records that a peek has found a message with `tag`. Returns whether to hide that message.
    #[inline]
    pub fn should_hide(&mut self, tag: u64) -> bool {
        if !self.is_mpich || !TOPOLOGY_TAGS.contains(&(tag as u32)) {
            return false;
        }
        self.hidden_count = (self.hidden_count + 1) % (HIDDEN_PEEK_COUNT + 1);
        self.hidden_count != 0
    }
}
