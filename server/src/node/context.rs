//! [`NodeContext`] owns the node's identity, its current settings and its log rate limits.

use std::time::{Duration, Instant};

use dashmap::DashMap;
use parking_lot::{RwLock, RwLockReadGuard};
use trunkline_proto::ids::NodeId;

use super::heap::HeapTrimmer;
use super::identity::NodeIdentity;
use crate::config::Config;
use crate::limits::RateLimiter;

/// The log lines that one user, or all other nodes together, can cause in a second.
const LOG_LINES_PER_SECOND: u32 = 20;

pub(crate) struct NodeContext {
    identity: NodeIdentity,
    config: RwLock<Config>,
    start_time: Instant,
    /// By user id; `None` is for other nodes.
    log_limiters: DashMap<Option<u32>, RateLimiter>,
    heap_trimmer: HeapTrimmer,
}

impl NodeContext {
    pub(crate) fn new(identity: NodeIdentity, config: Config) -> Self {
        Self {
            identity,
            config: config.into(),
            start_time: Instant::now(),
            log_limiters: DashMap::new(),
            heap_trimmer: HeapTrimmer::default(),
        }
    }

    pub(crate) fn identity(&self) -> &NodeIdentity {
        &self.identity
    }

    pub(crate) fn id(&self) -> NodeId {
        self.identity.id
    }

    pub(crate) fn host(&self) -> &str {
        &self.identity.host
    }

    /// The current settings. Taking a second guard while holding one can deadlock with a reload.
    pub(crate) fn config(&self) -> RwLockReadGuard<'_, Config> {
        self.config.read()
    }

    pub(crate) fn heap_trimmer(&self) -> &HeapTrimmer {
        &self.heap_trimmer
    }

    pub(crate) fn get_uptime(&self) -> Duration {
        self.start_time.elapsed()
    }

    /// Applies the reloadable settings, and returns the changed keys that need a restart.
    pub(crate) fn reload_config(&self, config: &Config) -> Vec<&'static str> {
        self.config.write().reload(config)
    }

    /// Whether a line that user `uid` caused is within the log rate limit.
    pub(crate) fn may_log_for_user(&self, uid: u32) -> bool {
        self.log_limiters.entry(Some(uid)).or_default().try_acquire(LOG_LINES_PER_SECOND)
    }

    /// Whether a line that another node caused is within the log rate limit.
    pub(crate) fn may_log_for_peers(&self) -> bool {
        self.log_limiters.entry(None).or_default().try_acquire(LOG_LINES_PER_SECOND)
    }
}
