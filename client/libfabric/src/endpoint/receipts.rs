//! Sends whose completion waits until the message is in its receiver's memory.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use trunkline::Peer;
use trunkline::raw::{Driver, Receipt};

use super::completion::CompletionInfo;

/// Messages to one peer arrive in order, so a poll checks only the oldest for each.
#[derive(Default)]
pub struct ReceiptTable {
    by_peer: FxHashMap<Peer, VecDeque<(Receipt, CompletionInfo)>>,
}

impl ReceiptTable {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_peer.is_empty()
    }

    pub fn push(&mut self, peer: Peer, receipt: Receipt, info: CompletionInfo) {
        self.by_peer.entry(peer).or_default().push_back((receipt, info));
    }

    /// Removes the sends that have been delivered or have failed.
    pub fn take_finished_sends(
        &mut self,
        driver: &Driver,
    ) -> Vec<(CompletionInfo, trunkline::Result<()>)> {
        let mut finished_operations = Vec::new();
        self.by_peer.retain(|_, sends| {
            while let Some(&(receipt, info)) = sends.front() {
                match driver.has_arrived(receipt) {
                    Ok(false) => return true,
                    result => finished_operations.push((info, result.map(drop))),
                }
                sends.pop_front();
            }
            false
        });
        finished_operations
    }
}
