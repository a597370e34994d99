//! Reads the heap of a peer of this node, where the kernel permits that.

use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use trunkline_proto::shm::Member;

use super::ShmTransport;
use crate::memory::RecvBuffer;
use crate::sys::{get_heap_token, read_process_memory};
use crate::transport::peer_map::PeerIndex;

/// Lets peers read the payloads of `member`'s sends. Returns false instead if `TRUNKLINE_HEAP_READS`
/// is 0.
pub(super) fn offer_heap(member: &Member) -> bool {
    let is_enabled = std::env::var_os("TRUNKLINE_HEAP_READS").is_none_or(|value| value != "0");
    if is_enabled && let Ok(token) = get_heap_token() {
        member.process.offer_heap(token);
    }
    is_enabled
}

impl ShmTransport {
    pub(in crate::transport) fn withdraw_heap(&self) {
        // Peers trust no read of an endpoint that has ended.
        if self.owns_slot() {
            self.own_member.process.withdraw_heap();
        }
    }

    pub(in crate::transport) fn can_read_heap(&self, index: PeerIndex) -> bool {
        self.peers.get(index).is_some_and(|(peer, _)| {
            !peer.has_failed_heap_read()
                && peer.member().process.get_heap_token().is_some()
                && self.allows_heap_reads
        })
    }

    pub(in crate::transport) fn read_heap(
        &mut self,
        index: PeerIndex,
        address: u64,
        buffer: RecvBuffer,
    ) -> bool {
        let Some((peer, _)) = self.peers.get(index) else { return false };
        let (process, own_process) = (&peer.member().process, &self.own_member.process);
        let is_valid = process.get_heap_token().is_some_and(|token| {
            let is_read = process.get_pid_seen_by(own_process).is_some_and(|pid| {
                read_process_memory(pid, token, address, buffer.bytes()).is_ok()
            });
            // The sender frees its buffer only after it has withdrawn its token, recorded its own
            // end, or seen this endpoint's.
            fence(Acquire);
            is_read
                && process.get_heap_token() == Some(token)
                && peer.is_connected_to(self.identity.slot)
                && self.owns_slot()
        });
        if !is_valid && let Some((peer, _)) = self.peers.get_mut(index) {
            peer.record_failed_heap_read();
        }
        is_valid
    }
}
