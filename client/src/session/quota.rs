//! The limits on an endpoint's regions: its own, and those that it shares with its job and user.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use trunkline_proto::address::Address;
use trunkline_proto::grpc::ClaimRegionsRequest;

use super::outage::spawn_thread;
use super::rpc::{call_service, connect};
use crate::{Error, Result};

/// How long freeing a region waits for the service's reply. A buffer can be freed in a poll.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(50);

/// A lower claim that the service has not replied to yet.
pub(crate) struct PendingRelease(Receiver<()>);

#[derive(Clone)]
pub(crate) struct RegionQuota {
    /// `region_limit`.
    pub(crate) endpoint_bytes: u64,
    /// The socket of a service that counts regions.
    socket: Option<PathBuf>,
    address: Address,
}

impl RegionQuota {
    pub(crate) fn new(endpoint_bytes: u64, socket: Option<PathBuf>, address: Address) -> Self {
        Self { endpoint_bytes, socket, address }
    }

    /// Lowers the claim to `bytes`, on a thread, so that a stopped service does not block the
    /// caller. While an earlier one is `pending`, the next claim tells the service instead.
    pub(crate) fn release(&self, bytes: u64, pending: &mut Option<PendingRelease>) {
        let is_running = |release: &PendingRelease| {
            release.0.recv_timeout(RELEASE_TIMEOUT) == Err(RecvTimeoutError::Timeout)
        };
        if self.socket.is_none() || pending.as_ref().is_some_and(is_running) {
            return;
        }
        let (quota, (sender, receiver)) = (self.clone(), mpsc::channel());
        spawn_thread(move || {
            let _ = (quota.claim(bytes, None), sender.send(()));
        });
        *pending = Some(PendingRelease(receiver)).filter(is_running);
    }

    /// Asks to have `bytes` of regions in all. Only a quota's refusal is an error: a service that
    /// is stopped or busy must not fail a job, and the next claim corrects the count.
    pub(crate) fn claim(&self, bytes: u64, pending: Option<PendingRelease>) -> Result<()> {
        // The lower claim must not arrive after this one.
        pending.map(|release| release.0.recv());
        let Some(socket) = &self.socket else { return Ok(()) };
        let request = ClaimRegionsRequest { address: self.address.to_bytes().into(), bytes };
        let send_request =
            |stream| call_service(stream, async |mut node| node.claim_regions(request).await);
        match connect(socket).and_then(send_request) {
            Ok(reply) if !reply.refusal.is_empty() => Err(Error::Refused(reply.refusal)),
            _ => Ok(()),
        }
    }
}
