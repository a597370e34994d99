//! The limits on outgoing dials, arranged so that an unresponsive destination delays only those
//! who dial it.
//!
//! Each user has separate pools. Within them, a destination holds a few sockets at most, and a
//! handshake that stalls releases its permit after a short timeout.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::limits::{Entry, KeyedSemaphore, KeyedState, Permit, TimedPermit, get_descriptor_limit};

/// Connections of one pool to one destination.
const DIALS_PER_DESTINATION: usize = 4;
/// Connections of one pool that are making progress. Each holds tens of kibibytes.
const ACTIVE_DIALS_PER_POOL: usize = 16;
/// How long a dial waits for a socket of its pool. Its retry may have other addresses and pools.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(3);

/// Dials of different classes never wait for each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum DialClass {
    Normal,
    /// Heartbeats and status updates of a running job.
    Critical,
    /// The destination did not answer the last time.
    Retry,
    /// For a direct connection, which no job waits for.
    Direct,
    /// For status and the other commands that ask many nodes.
    Query,
}

/// The dials that share limits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct DialPool {
    /// `None` for a trunk to an address that a service gave, which no user can forge.
    pub uid: Option<u32>,
    pub class: DialClass,
}

type Destination = (DialPool, String);

pub(super) struct DialLimits {
    by_destination: KeyedSemaphore<Destination>,
    last_failures: KeyedState<Destination, watch::Sender<String>>,
    sockets: KeyedSemaphore<DialPool>,
    active: KeyedSemaphore<DialPool>,
}

/// A permit to dial one destination.
pub(super) struct DestinationPermit {
    last_failure: Arc<Entry<Destination, watch::Sender<String>>>,
    _permit: Permit,
}

impl DestinationPermit {
    /// Fails the dials that wait for the same destination, so that each need not time out in turn.
    pub(super) fn report_failure(&self, reason: &str) {
        self.last_failure.send_replace(reason.into());
    }
}

impl DialLimits {
    pub(super) fn new() -> Self {
        Self {
            by_destination: KeyedSemaphore::new(DIALS_PER_DESTINATION),
            last_failures: KeyedState::default(),
            sockets: KeyedSemaphore::new((get_descriptor_limit() / 64).clamp(8, 1024)),
            active: KeyedSemaphore::new(ACTIVE_DIALS_PER_POOL),
        }
    }

    /// The error is that of another dial to `destination`, which failed meanwhile.
    pub(super) async fn acquire_destination(
        &self,
        pool: DialPool,
        destination: String,
    ) -> Result<DestinationPermit, String> {
        let key = (pool, destination);
        let last_failure = self.last_failures.get_or_create(key.clone(), watch::Sender::default);
        let mut failures = last_failure.subscribe();
        tokio::select! {
            biased;
            _ = failures.changed() => Err(failures.borrow().clone()),
            permit = self.by_destination.acquire(key) => {
                Ok(DestinationPermit { last_failure, _permit: permit })
            }
        }
    }

    pub(super) async fn acquire_socket(&self, pool: DialPool) -> io::Result<Permit> {
        tokio::time::timeout(SOCKET_TIMEOUT, self.sockets.acquire(pool))
            .await
            .map_err(|_| io::Error::other(format!("too many other dials of this user wait for an answer: no socket was free for {SOCKET_TIMEOUT:?}")))
    }

    pub(super) async fn acquire_active_permit(&self, pool: DialPool) -> TimedPermit {
        TimedPermit::start(self.active.acquire(pool).await)
    }
}
