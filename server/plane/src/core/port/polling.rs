//! The set of ports whose command queues the engine polls directly.
//!
//! Any other port is found through its job's ready bitmap, so an idle port costs nothing per round.

use std::time::Duration;

use slotmap::SlotMap;

use super::state::Port;
use crate::core::common::context::Context;
use crate::core::common::keys::{JobKey, PortKey};
use crate::core::common::timers::Timer;
use crate::core::job::JobTable;

/// How long a port is polled after its last activity.
const POLL_DURATION: Duration = Duration::from_millis(1);
/// The delay of one more poll after the poll flag is cleared, for a writer that still saw it set.
const RECHECK_DELAY: Duration = Duration::from_millis(1);
/// Above this number of ports, scanning the ready bitmap is faster than polling each.
const MAX_FLAGGED_PORTS: usize = 32;

#[derive(Default)]
pub(crate) struct PollSet {
    keys: Vec<PortKey>,
}

impl PollSet {
    /// Polls `port` for `POLL_DURATION`, or only once if the set is full.
    #[inline]
    pub fn insert(
        &mut self,
        key: PortKey,
        port: &mut Port,
        jobs: &mut JobTable,
        context: &Context,
    ) {
        port.poll_state.updated_at = context.now();
        if !std::mem::replace(&mut port.poll_state.is_in_poll_set, true) {
            self.keys.push(key);
            if self.keys.len() <= MAX_FLAGGED_PORTS {
                port.set_poll_flag(true);
            }
        }
        jobs.start_polling(port.job(), context);
    }

    /// Advances `cursor` past the next port that has commands, and removes idle ports on the way.
    #[inline]
    pub fn find_next_ready(
        &mut self,
        cursor: &mut usize,
        ports: &mut SlotMap<PortKey, Port>,
        jobs: &mut JobTable,
        context: &mut Context,
    ) -> Option<PortKey> {
        while let Some(&key) = self.keys.get(*cursor) {
            if let Some(port) = ports.get_mut(key) {
                if port.has_commands() {
                    self.insert(key, port, jobs, context);
                    *cursor += 1;
                    return Some(key);
                }
                let state = &port.poll_state;
                if state.is_flag_set && context.now() < state.updated_at + POLL_DURATION
                    || !try_stop_polling(key, port, context)
                {
                    *cursor += 1;
                    continue;
                }
            }
            self.keys.swap_remove(*cursor);
        }
        None
    }

    /// Removes every port that has no commands, except those of `polled_job`. Returns whether no
    /// other port remains.
    pub fn prepare_sleep(
        &mut self,
        ports: &mut SlotMap<PortKey, Port>,
        polled_job: Option<JobKey>,
        context: &mut Context,
    ) -> bool {
        let is_exempt = |port: &Port| Some(port.job()) == polled_job;
        self.keys.retain(|&key| {
            ports
                .get_mut(key)
                .is_some_and(|port| is_exempt(port) || !try_stop_polling(key, port, context))
        });
        self.keys.iter().all(|&key| is_exempt(&ports[key]))
    }

    pub fn handle_recheck_timer(
        &mut self,
        key: PortKey,
        port: &mut Port,
        jobs: &mut JobTable,
        context: &mut Context,
    ) {
        let state = &mut port.poll_state;
        let deadline = state.updated_at + RECHECK_DELAY;
        state.has_recheck_timer = !state.is_flag_set && context.now() < deadline;
        if state.has_recheck_timer {
            context.set_timer(deadline, Timer::RecheckPort(key));
        }
        if port.has_commands() {
            self.insert(key, port, jobs, context);
        }
    }
}

/// Clears the poll flag. Returns whether `port` has no commands; the caller then removes its key.
fn try_stop_polling(key: PortKey, port: &mut Port, context: &mut Context) -> bool {
    if port.poll_state.is_flag_set {
        port.set_poll_flag(false);
        port.poll_state.updated_at = context.now();
        if !std::mem::replace(&mut port.poll_state.has_recheck_timer, true) {
            context.set_timer(context.now() + RECHECK_DELAY, Timer::RecheckPort(key));
        }
    }
    port.poll_state.is_in_poll_set = port.has_commands();
    !port.poll_state.is_in_poll_set
}
