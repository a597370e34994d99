//! An endpoint's peers by `fi_addr_t`, and the reference counts that decide when to free them.
//!
//! Freeing a departed peer drops its unexpected messages, so that waits until the application has
//! received them all and has removed the peer's address.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use trunkline::raw::Driver;
use trunkline::{Peer, RecvTag};

use crate::av::{get_generation, get_index};
use crate::channel::ALL_CHANNELS;

#[derive(Default)]
struct PeerUsage {
    /// The AV entries and claimed messages that refer to the peer.
    reference_count: u32,
    has_departed: bool,
}

#[derive(Default)]
pub struct PeerTable {
    /// The peers that the endpoint has used, by AV index, each with its generation.
    by_index: Vec<Option<(u32, Peer)>>,
    usage: FxHashMap<Peer, PeerUsage>,
    /// The departed peers that have no reference.
    unreferenced_peers: Vec<Peer>,
    /// How many of `unreferenced` had unexpected messages at the last reclaim.
    retained_count: usize,
}

impl PeerTable {
    #[inline]
    pub fn get(&self, fi_addr: u64) -> Option<Peer> {
        let (generation, peer) = (*self.by_index.get(get_index(fi_addr))?)?;
        (generation == get_generation(fi_addr)).then_some(peer)
    }

    /// Whether no address has ever been used.
    #[inline]
    pub fn is_unused(&self) -> bool {
        self.by_index.is_empty()
    }

    pub fn insert(&mut self, fi_addr: u64, peer: Peer) {
        let index = get_index(fi_addr);
        self.by_index.resize(self.by_index.len().max(index + 1), None);
        self.by_index[index] = Some((get_generation(fi_addr), peer));
        self.add_reference(peer);
    }

    pub fn remove(&mut self, fi_addr: u64) {
        if let Some((_, peer)) = self.by_index.get_mut(get_index(fi_addr)).and_then(Option::take) {
            self.remove_reference(peer);
        }
    }

    pub fn add_reference(&mut self, peer: Peer) {
        self.usage.entry(peer).or_default().reference_count += 1;
    }

    pub fn remove_reference(&mut self, peer: Peer) {
        let Entry::Occupied(mut usage) = self.usage.entry(peer) else { return };
        usage.get_mut().reference_count -= 1;
        if usage.get().reference_count == 0 && usage.remove().has_departed {
            self.unreferenced_peers.push(peer);
        }
    }

    pub fn record_departure(&mut self, peer: Peer) {
        match self.usage.get_mut(&peer) {
            Some(usage) => usage.has_departed = true,
            None => self.unreferenced_peers.push(peer),
        }
    }

    /// A reclaim is due when `unreferenced` has doubled, so a departure has constant amortized cost.
    #[inline]
    pub fn is_reclaim_due(&self) -> bool {
        self.unreferenced_peers.len() > 2 * self.retained_count
    }

    /// Frees the departed peers that have no reference and no message. Polls `driver`.
    #[cold]
    pub fn reclaim_departed_peers(&mut self, driver: &mut Driver) {
        self.unreferenced_peers.retain(|&peer| {
            // It may have gained a reference since it was listed.
            if let Some(usage) = self.usage.get_mut(&peer) {
                usage.has_departed = true;
                return false;
            }
            let has_messages = ALL_CHANNELS.into_iter().any(|channel| {
                matches!(driver.probe(peer.into(), RecvTag::ANY.channel(channel)), Ok(Some(_)))
            });
            if !has_messages {
                // This fails only if the endpoint has failed, after which no peers are added.
                let _ = driver.forget_peer(peer);
            }
            has_messages
        });
        self.retained_count = self.unreferenced_peers.len();
    }
}
