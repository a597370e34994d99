//! One simulated process: when its program runs, sleeps and exits.
//!
//! It sleeps as a blocked call does, so that a lost wake-up is detected.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use trunkline::Address;
use trunkline::simulation::get_time;
use trunkline_proto::shm::{Member, Shared};

use super::local_job::AttachedProcess;
use super::oracle::{JobOracle, MemberPhase};
use super::program::Program;
use super::script::Action;
use super::session::SessionHandle;
use super::trace::trace;

const JOIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct SimulatedProcess {
    node_index: usize,
    member: usize,
    /// `None` once it has exited.
    program: Option<Program>,
    script: VecDeque<Action>,
    /// The number of actions that it may start now.
    permitted_action_count: usize,
    session: SessionHandle,
    shared_member: Shared<Member>,
    is_stopped: bool,
    /// The timeout of its sleep on the wake flag.
    sleep_deadline: Option<Instant>,
    /// The end of a sleep inside the library, which nothing interrupts.
    blocked_until: Instant,
}

impl SimulatedProcess {
    pub(super) fn new(
        attached: AttachedProcess,
        node_index: usize,
        member: usize,
        script: VecDeque<Action>,
        random: SmallRng,
    ) -> Self {
        Self {
            node_index,
            member,
            program: Some(Program::new(attached.endpoint, member, random)),
            script,
            permitted_action_count: 0,
            session: attached.session,
            shared_member: attached.member,
            is_stopped: false,
            sleep_deadline: None,
            blocked_until: get_time(),
        }
    }

    pub(super) fn node_index(&self) -> usize {
        self.node_index
    }

    pub(super) fn shared_member(&self) -> &Member {
        &self.shared_member
    }

    pub(super) fn has_exited(&self) -> bool {
        self.program.is_none()
    }

    /// Whether it may start an action now.
    pub(super) fn has_actions(&self) -> bool {
        self.permitted_action_count > 0
            && !self.script.is_empty()
            && !self.is_stopped
            && !self.has_exited()
    }

    pub(super) fn set_stopped(&mut self, is_stopped: bool) {
        self.is_stopped = is_stopped;
    }

    pub(super) fn permit_actions(&mut self, count: usize) {
        self.permitted_action_count = self.permitted_action_count.saturating_add(count);
    }

    pub(super) fn kill(&mut self, oracle: &mut JobOracle) {
        if self.program.take().is_some() {
            oracle.set_phase(self.member, MemberPhase::Killed);
            self.session.lock().has_process_exited = true;
        }
    }

    pub(super) fn describe_state(&self, oracle: &JobOracle) -> String {
        let pending =
            self.program.as_ref().map(Program::describe_pending_operations).unwrap_or_default();
        let (member, node, phase) = (self.member, self.node_index, oracle.get_phase(self.member));
        format!("member {member} on node {node} is {phase:?} {pending}")
    }

    pub(super) fn get_next_deadline(&self, now: Instant) -> Option<Instant> {
        let deadline =
            if now < self.blocked_until { Some(self.blocked_until) } else { self.sleep_deadline };
        deadline.filter(|_| !self.has_exited() && !self.is_stopped)
    }

    /// Makes one call of the library, unless it sleeps. Returns whether it did. Without
    /// `may_need_timer`, no operation may depend on the timeout of a sleep to succeed.
    pub(super) fn run_step(
        &mut self,
        oracle: &mut JobOracle,
        foreign_rank: Option<Address>,
        may_need_timer: bool,
    ) -> bool {
        let now = get_time();
        let Some(program) =
            self.program.as_mut().filter(|_| !self.is_stopped && now >= self.blocked_until)
        else {
            return false;
        };
        let (phase, wake_flag) = (oracle.get_phase(self.member), &self.shared_member.wake_flag);
        let is_asleep = self.sleep_deadline.is_some() && wake_flag.is_armed();
        if phase == MemberPhase::Running
            && self.permitted_action_count > 0
            && let Some(action) = self.script.pop_front()
        {
            trace!("{}: {action:?}", program.endpoint_mut().address());
            self.permitted_action_count -= 1;
            self.sleep_deadline = None;
            program.start_action(action, oracle, foreign_rank);
        } else if self.script.is_empty() && program.advance_shutdown(oracle) {
            self.sleep_deadline = None;
        } else if is_asleep && self.sleep_deadline > Some(now) {
            return false;
        } else if phase == MemberPhase::Joining {
            wake_flag.arm();
            program.poll_join(oracle);
            let is_joining = oracle.get_phase(self.member) == MemberPhase::Joining;
            self.sleep_deadline = is_joining.then_some(now + JOIN_POLL_INTERVAL);
        } else {
            let endpoint = program.endpoint_mut();
            let timeout = if endpoint.progress() { None } else { endpoint.prepare_wait() };
            self.sleep_deadline = timeout.map(|timeout| now + timeout);
            // The program gets no result before a call that has slept returns.
            if get_time() == now {
                let success_count = program.collect_results(oracle);
                assert!(
                    !is_asleep || success_count == 0 || may_need_timer,
                    "member {} was not woken for {success_count} completions",
                    self.member
                );
                if phase == MemberPhase::Closing {
                    program.poll_close(oracle);
                }
            }
        }
        if get_time() > now {
            (self.blocked_until, self.sleep_deadline) = (get_time(), None);
        }
        match oracle.get_phase(self.member) {
            MemberPhase::Closed => self.program = None,
            MemberPhase::Killed => self.kill(oracle),
            _ => {}
        }
        true
    }
}
