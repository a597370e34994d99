//! The flag by which an endpoint disconnects a peer of its node that is still alive.
//!
//! The peer reads the flag before each copy into the endpoint's memory, and after each copy from it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use trunkline_proto::ids::Slot;
use trunkline_proto::shm::{JobKind, Member, Segment};

use super::peer::ShmPeer;

pub(super) fn publish_disconnect(segment: &Segment, own_member: &Member, peer: &ShmPeer) {
    own_member.disconnected.insert(peer.slot());
    // Pairs with the fence in `ShmTransport::access`.
    fence(SeqCst);
    if !peer.is_alive() {
        // The slot's next endpoint may have run `clear_slot` already.
        own_member.disconnected.remove(peer.slot());
    }
    segment.header().record_change();
    peer.member().wake_flag.wake();
}

/// Clears the flags that were meant for earlier endpoints in `own_slot`.
pub(super) fn clear_slot(segment: &Segment, own_slot: Slot) {
    // The slots of a ranked job are not reused.
    if segment.job_kind() == JobKind::Open {
        fence(SeqCst);
        let members = segment.used_members().iter();
        for member in members.filter(|member| member.disconnected.contains(own_slot)) {
            member.disconnected.remove(own_slot);
        }
    }
}
