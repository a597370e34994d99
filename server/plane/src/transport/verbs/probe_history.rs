//! What earlier probes have shown about which ports reach which.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::path::Path;

/// How long a path whose probe failed is avoided, if there are others.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct HistoryState {
    /// The time of each path's last failure, keyed by the path's description.
    failure_times: HashMap<String, Instant>,
    /// For each local port, the name of the remote port that it has reached last. Nodes are mostly
    /// cabled alike, so that is the best guess for a new peer.
    reached_ports: HashMap<String, String>,
    has_probed_ties: bool,
}

#[derive(Default)]
pub struct ProbeHistory(Mutex<HistoryState>);

impl ProbeHistory {
    pub fn record_results<'a>(&self, results: impl IntoIterator<Item = (&'a Path, bool)>) {
        let state = &mut *self.0.lock();
        state.failure_times.retain(|_, time| time.elapsed() < FAILURE_TIMEOUT);
        for (path, is_reachable) in results {
            if is_reachable {
                state.failure_times.remove(&path.to_string());
                state.reached_ports.insert(path.local.name.clone(), path.remote.name.clone());
            } else {
                state.failure_times.insert(path.to_string(), Instant::now());
            }
        }
    }

    pub fn forget_failures(&self) {
        self.0.lock().failure_times.clear();
    }

    pub fn has_failed(&self, path: &Path) -> bool {
        let failure_times = &self.0.lock().failure_times;
        !failure_times.is_empty()
            && failure_times.get(&path.to_string()).is_some_and(|it| it.elapsed() < FAILURE_TIMEOUT)
    }

    pub fn has_reached_port(&self, path: &Path) -> bool {
        self.0.lock().reached_ports.get(&path.local.name) == Some(&path.remote.name)
    }

    /// Returns true once. That handshake finds the cabling, which the later ones need not do.
    pub fn take_first_handshake(&self) -> bool {
        !std::mem::replace(&mut self.0.lock().has_probed_ties, true)
    }
}
