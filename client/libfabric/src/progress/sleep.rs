//! A sleep that is prepared under the domain's lock and taken outside it.

use std::time::Duration;

use trunkline::raw::Sleeper;

use crate::domain::{Domain, PollTarget};
use crate::sys;

/// A thread can sleep on only one endpoint. This bounds its sleep if the target has several or none.
const MULTI_ENDPOINT_TIMEOUT: Duration = Duration::from_millis(1);

pub struct PreparedSleep {
    sleeper: Option<Sleeper>,
    timeout: Duration,
}

impl PreparedSleep {
    /// Returns `None` if there is work to do. An event after this call ends the sleep.
    pub fn prepare(domain: &mut Domain, target: PollTarget) -> Option<Self> {
        let endpoint_ids = domain.get_bound_endpoints(&target);
        let max_timeout =
            if endpoint_ids.len() == 1 { Duration::MAX } else { MULTI_ENDPOINT_TIMEOUT };
        let Some(&first_id) = endpoint_ids.first() else {
            return Some(Self { sleeper: None, timeout: max_timeout });
        };
        let mut endpoint = domain.get_endpoint(first_id);
        let Some((sleeper, timeout)) = endpoint.client().prepare_sleep() else {
            endpoint.client().mark_progress();
            endpoint.drain_completions();
            return None;
        };
        Some(Self { sleeper: Some(sleeper), timeout: timeout.min(max_timeout) })
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Lets the library of `trunkline exec` take this sleep, together with its own futexes.
    pub fn sleep_long(prepared_sleep: Option<&Self>) {
        let sleeper = prepared_sleep.and_then(|sleep| sleep.sleeper.as_ref());
        sys::sleep_long(sleeper, prepared_sleep.map_or(Duration::ZERO, Self::timeout));
    }

    pub fn sleep(&self, max_timeout: Duration) {
        match &self.sleeper {
            Some(sleeper) => sleeper.sleep(self.timeout.min(max_timeout)),
            None => std::thread::sleep(self.timeout.min(max_timeout)),
        }
    }
}
