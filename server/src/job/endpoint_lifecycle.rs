//! The transitions of one endpoint of a [`Job`].
//!
//! A new endpoint is `Reserved`, and a restored one `ResumePending`. The hand-off makes either
//! `Attached`. An endpoint that ends is `Draining` until every engine has delivered its messages.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use trunkline_proto::grpc::{AttachReply, Ranked, Resume};
use trunkline_proto::handoff::OWNER_NOT_RESUMED;
use trunkline_proto::ids::{AreaId, EndpointNumber, MemoryId, Slot};
use trunkline_proto::shm::{Area, Ending, MemoryFile, Shared};

use super::{Job, JobState};
use crate::core::{EngineCommand, NewPort};
use crate::counters::add_member_counts;
use crate::job::area_pool::EndCause;
use crate::job::endpoint_table::{Endpoint, EndpointState, Reservation};
use crate::job::index::Token;
use crate::job::liveness::WaitOutcome;
use crate::job::process::ProcessId;
use crate::journal::Key;
use crate::limits::Admission;

const CHECKED_BY_CALLER: &str = "the caller checked that the endpoint and the segment exist";

/// The socket of an attached endpoint, and the task that serves it until the endpoint ends.
pub(crate) struct Session<Task> {
    pub socket: Arc<UnixStream>,
    pub task: Task,
}

/// One attempt to resume, between sending the descriptors and the client's confirmation.
pub(crate) struct ResumeAttempt {
    number: EndpointNumber,
    area_mapping: Shared<Area>,
    token: Token,
    lost_peer_count: u32,
}

impl Job {
    /// Reserves a slot and an area for `process`, which has `timeout` to complete the hand-off.
    pub(in crate::job) fn reserve_endpoint(
        self: &Arc<Self>,
        ranked: Option<&Ranked>,
        (process, launch_rank): (ProcessId, Option<u32>),
        reservation: Reservation,
        timeout: Duration,
    ) -> Result<AttachReply, Status> {
        let state = &mut *self.state.lock();
        ranked.map_or(Ok(()), |ranked| self.check_rank_is_free(state, ranked))?;
        let limit = self.dependencies.node.config().max_endpoints_per_job;
        let slot =
            state.endpoints.find_free_slot().filter(|_| state.endpoints.live_count() < limit);
        let Some((slot, area)) = slot.and_then(|slot| Some((slot, self.areas.allocate_area()?)))
        else {
            return Err(Status::resource_exhausted(format!(
                "job {:?} has {} endpoints on this node, and max_endpoints_per_job is {limit}",
                self.key().name,
                state.endpoints.iter().count()
            )));
        };
        let number =
            ranked.map_or(EndpointNumber::open(slot, area), |ranked| EndpointNumber(ranked.rank));
        let mut endpoint = Endpoint::new(slot, area, EndpointState::Reserved, process, reservation);
        endpoint.set_launch_rank(launch_rank);
        self.monitor_endpoint(number, &mut endpoint, async move {
            tokio::time::sleep(timeout).await;
            Ending::Lost
        });
        let reply = self.issue_token(number, &mut endpoint);
        state.endpoints.insert(number, endpoint);
        Ok(reply)
    }

    fn check_rank_is_free(&self, state: &JobState, ranked: &Ranked) -> Result<(), Status> {
        let (Ranked { rank, size, .. }, name) = (ranked, &self.key().name);
        let job_size = self.spec.get_kind().rank_count();
        if *size != job_size {
            return Err(Status::invalid_argument(format!(
                "rank {rank} gives job {name:?} {size} ranks, but an earlier rank gave it {job_size}"
            )));
        }
        match state.endpoints.get(EndpointNumber(*rank)) {
            None => Ok(()),
            Some(owner) => Err(Status::already_exists(format!(
                "process {} is rank {rank} of job {name:?} already; give each job a name of its \
                 own in TRUNKLINE_JOB",
                owner.process().pid
            ))),
        }
    }

    /// Issues a new token for a rank that `process` reserved in a call which it then abandoned.
    pub(in crate::job) fn renew_reservation(
        &self,
        ranked: &Ranked,
        process: ProcessId,
    ) -> Option<AttachReply> {
        let (number, mut state) = (EndpointNumber(ranked.rank), self.state.lock());
        let endpoint = state.endpoints.get_mut(number)?;
        let is_retry = endpoint.state() == EndpointState::Reserved
            && process.pid != 0
            && endpoint.process() == process
            && ranked.size == self.spec.get_kind().rank_count();
        is_retry.then(|| self.issue_token(number, endpoint))
    }

    /// Issues a token to a restored endpoint. Returns `None` if none matches `resume`.
    pub(in crate::job) fn reserve_resume(
        &self,
        number: EndpointNumber,
        resume: &Resume,
    ) -> Option<Result<AttachReply, Status>> {
        let mut state = self.state.lock();
        let endpoint = state.endpoints.get_mut(number)?;
        if (endpoint.slot(), endpoint.area()) != (Slot(resume.slot), AreaId(resume.area)) {
            return None;
        }
        match endpoint.state() {
            EndpointState::ResumePending => {
                endpoint.set_lost_peer_count(resume.lost_peers);
                Some(Ok(self.issue_token(number, endpoint)))
            }
            EndpointState::Attached => Some(Err(Status::unavailable(format!(
                "{} is still attached through another session socket",
                self.dependencies.node.identity().build_address(self.instance(), number)
            )))),
            EndpointState::Reserved | EndpointState::Draining(_) => None,
        }
    }

    fn issue_token(&self, number: EndpointNumber, endpoint: &mut Endpoint) -> AttachReply {
        let (node, token) = (&self.dependencies.node, rand::random());
        self.set_token(number, endpoint, token);
        AttachReply {
            token: token.into(),
            address: node.identity().build_address(self.instance(), number).to_bytes().into(),
            slot: endpoint.slot().0,
            area: endpoint.area().0,
            engines: self.dependencies.engines.engine_count() as u32,
            settings: Some(node.config().to_client_settings()),
            features: 0,
        }
    }

    /// Makes `token` the endpoint's only valid one.
    fn set_token(&self, number: EndpointNumber, endpoint: &mut Endpoint, token: Token) {
        endpoint.replace_token(|| {
            self.dependencies.index.register_token(token, self.instance(), number)
        });
    }

    /// Adds an endpoint of a previous service. Until it resumes, only the exit of its process or
    /// the release of its liveness lock ends it.
    pub(in crate::job) fn restore_endpoint(
        self: &Arc<Self>,
        number: EndpointNumber,
        mut endpoint: Endpoint,
    ) {
        let is_invisible = endpoint.exit_monitor().is_invisible();
        // Without a lock file, nothing else would end an endpoint whose process is invisible.
        let timeout = if is_invisible {
            self.dependencies.node.config().restart_timeout
        } else {
            Duration::MAX
        };
        let release =
            self.dependencies.liveness_locks.wait_for_release(self.instance(), number, timeout);
        self.monitor_endpoint(number, &mut endpoint, async move {
            match release.await {
                WaitOutcome::LockReleased if is_invisible => Ending::Died,
                WaitOutcome::LockReleased | WaitOutcome::TimedOut => Ending::Lost,
            }
        });
        let state = &mut *self.state.lock();
        if self.spec.ranked.is_some() {
            state.ranks.add_local_rank(number, endpoint.slot());
        }
        self.areas.mark_area_used(endpoint.area());
        state.endpoints.insert(number, endpoint);
    }

    /// Calls `update_endpoint` on an endpoint that is a member, and journals the result.
    pub(in crate::job) fn update_member<T>(
        &self,
        number: EndpointNumber,
        update_endpoint: impl FnOnce(&mut Endpoint) -> T,
    ) -> Option<T> {
        let mut state = self.state.lock();
        let endpoint =
            state.endpoints.get_mut(number).filter(|endpoint| endpoint.state().is_member())?;
        let result = update_endpoint(endpoint);
        self.write_endpoint_record(number, endpoint);
        Some(result)
    }

    fn write_endpoint_record(&self, number: EndpointNumber, endpoint: &Endpoint) {
        self.dependencies.journal.put(Key::Endpoint(self.instance(), number), endpoint.to_record());
    }

    /// Stores those of an endpoint's `memories` that the service does not hold yet. The job must
    /// have its segment.
    pub(crate) fn add_memories(
        &self,
        number: EndpointNumber,
        memories: Vec<MemoryFile>,
    ) -> io::Result<()> {
        let JobState { memory, endpoints, .. } = &mut *self.state.lock();
        let endpoint = endpoints
            .get_mut(number)
            .filter(|endpoint| !matches!(endpoint.state(), EndpointState::Draining(_)));
        let (Some(memory), Some(endpoint)) = (memory, endpoint) else {
            return Err(io::Error::other(format!("endpoint {number} has ended")));
        };
        let areas = memory.segment().areas();
        let held_files = areas.list_files(endpoint.area());
        for (id, file) in memories.into_iter().enumerate() {
            match held_files.get(id) {
                Some(held) if held.inode() == file.inode() => continue,
                Some(_) => {
                    return Err(io::Error::other(format!(
                        "memory {id} of endpoint {number} is another memfd"
                    )));
                }
                // The endpoint's own charge covers memory 0, and a restored one has its charges.
                None if id <= endpoint.registered_memory_count() => {}
                None => {
                    let charge =
                        self.dependencies.budgets.charge_memory(self.key().uid, Admission::New);
                    endpoint.add_memory_charge(
                        charge.map_err(|status| io::Error::other(status.message()))?,
                    );
                    if endpoint.state().is_member() {
                        self.write_endpoint_record(number, endpoint);
                    }
                }
            }
            areas.add_file(endpoint.area(), Arc::new(file))?;
        }
        Ok(())
    }

    /// A memory of one of the job's endpoints, for a local peer that cannot open it through
    /// `/proc`.
    pub(crate) fn get_memory(&self, area: AreaId, id: MemoryId) -> io::Result<Arc<MemoryFile>> {
        let state = self.state.lock();
        let files =
            state.segment().map(|segment| segment.areas().list_files(area)).unwrap_or_default();
        files.get(id.0 as usize).cloned().ok_or_else(|| {
            let mut endpoints = state.endpoints.iter().map(|(_, endpoint)| endpoint);
            if endpoints.any(|endpoint| {
                endpoint.area() == area && endpoint.state() == EndpointState::ResumePending
            }) {
                return io::Error::other(OWNER_NOT_RESUMED);
            }
            io::Error::other(format!("area {area} has no memory {id}"))
        })
    }

    /// Attaches a reserved endpoint of a job that has its segment, and passes it the segment, the
    /// doorbells and its liveness lock through `send_descriptors`. It ends when `session` does.
    pub(crate) fn activate_endpoint(
        self: &Arc<Self>,
        number: EndpointNumber,
        session: Session<impl Future<Output = Ending> + Send + 'static>,
        send_descriptors: impl FnOnce(&[BorrowedFd]) -> io::Result<()>,
    ) -> io::Result<()> {
        let state = &mut *self.state.lock();
        let segment = state.segment().expect(CHECKED_BY_CALLER);
        let endpoint = state.endpoints.get(number).expect(CHECKED_BY_CALLER);
        let (slot, area_mapping) = (endpoint.slot(), segment.areas().map_area(endpoint.area())?);
        segment.member(slot).activate(number, endpoint.area());
        segment.header().slots_used.fetch_max(slot.0 + 1, Relaxed);
        let liveness_lock = self.write_provisional_record(number, endpoint);
        self.add_ports(state, number, area_mapping, session);
        if self.spec.ranked.is_some() {
            state.ranks.add_local_rank(number, slot);
            self.report_needed.notify_one();
        } else {
            // The next service must not allocate this area, and thus this address, again.
            self.write_record(state);
        }
        let mut descriptors = state.memory.as_ref().expect(CHECKED_BY_CALLER).list_descriptors();
        descriptors.extend(liveness_lock.as_ref().map(AsFd::as_fd));
        send_descriptors(&descriptors)
            .inspect_err(|_| self.end_endpoint_locked(state, number, Ending::Lost))?;
        self.write_endpoint_record(number, state.endpoints.get(number).expect(CHECKED_BY_CALLER));
        Ok(())
    }

    /// Journals a reserved endpoint, and returns its liveness lock. Without the lock the endpoint
    /// still works, and a later service monitors its process.
    fn write_provisional_record(
        &self,
        number: EndpointNumber,
        endpoint: &Endpoint,
    ) -> Option<File> {
        let liveness_lock = self.dependencies.liveness_locks.create(self.instance(), number).ok();
        self.write_endpoint_record(number, endpoint);
        liveness_lock
    }

    #[cfg(test)]
    pub(crate) fn simulate_interrupted_handoff(&self, number: EndpointNumber) {
        let state = self.state.lock();
        self.write_provisional_record(number, state.endpoints.get(number).unwrap()).unwrap();
    }

    /// Passes the descriptors to a restored endpoint of a job that has its segment. A client that
    /// abandons this attempt clears its ports for the next, so no engine gets them yet.
    pub(crate) fn begin_resume(
        &self,
        number: EndpointNumber,
        send_descriptors: impl FnOnce(&[BorrowedFd]) -> io::Result<()>,
    ) -> io::Result<ResumeAttempt> {
        let state = self.state.lock();
        let memory = state.memory.as_ref().expect(CHECKED_BY_CALLER);
        let endpoint = state.endpoints.get(number).expect(CHECKED_BY_CALLER);
        let attempt = ResumeAttempt {
            number,
            area_mapping: memory.segment().areas().map_area(endpoint.area())?,
            token: endpoint.token().expect("the caller found the endpoint by its token"),
            lost_peer_count: endpoint.lost_peer_count(),
        };
        send_descriptors(&memory.list_descriptors()).map(|()| attempt)
    }

    /// Attaches an endpoint that has confirmed `attempt`. It ends when `session` does.
    pub(crate) fn complete_resume(
        self: &Arc<Self>,
        attempt: ResumeAttempt,
        session: Session<impl Future<Output = Ending> + Send + 'static>,
    ) -> io::Result<()> {
        let (number, state) = (attempt.number, &mut *self.state.lock());
        let endpoint = state.endpoints.get_mut(number);
        let Some(endpoint) =
            endpoint.filter(|endpoint| endpoint.state() == EndpointState::ResumePending)
        else {
            return Err(io::Error::other(format!("endpoint {number} has ended")));
        };
        // A call that the client had abandoned may have been served since this attempt's.
        endpoint.set_lost_peer_count(attempt.lost_peer_count);
        self.set_token(number, endpoint, attempt.token);
        self.add_ports(state, number, attempt.area_mapping, session);
        self.clear_resume_pending_if_done(state);
        Ok(())
    }

    fn clear_resume_pending_if_done(&self, state: &JobState) {
        if !state.endpoints.has_pending_resume() {
            self.set_resume_pending(false);
        }
    }

    /// Gives the engines an endpoint's ports, and makes it `Attached`.
    fn add_ports(
        self: &Arc<Self>,
        state: &mut JobState,
        number: EndpointNumber,
        area_mapping: Shared<Area>,
        session: Session<impl Future<Output = Ending> + Send + 'static>,
    ) {
        let endpoint = state.endpoints.get_mut(number).expect(CHECKED_BY_CALLER);
        let port = NewPort {
            job: self.instance(),
            number,
            slot: endpoint.slot(),
            area: endpoint.area(),
            memory: area_mapping,
            lost_peers: endpoint.lost_peer_count(),
        };
        self.dependencies.engines.broadcast_command(|| EngineCommand::AddPort(port.clone()));
        endpoint.set_session_socket(session.socket);
        self.monitor_endpoint(number, endpoint, session.task);
        state.endpoints.set_state(number, EndpointState::Attached);
        let member_count = state.endpoints.member_count() as u32;
        state.segment().expect(CHECKED_BY_CALLER).header().set_member_count(member_count);
    }

    /// Ends an endpoint when its process exits or `end_condition` completes. This replaces any
    /// previous condition.
    fn monitor_endpoint(
        self: &Arc<Self>,
        number: EndpointNumber,
        endpoint: &mut Endpoint,
        end_condition: impl Future<Output = Ending> + Send + 'static,
    ) {
        let (job, exit_monitor) = (self.clone(), endpoint.exit_monitor().clone());
        endpoint.set_monitor_task(AbortOnDropHandle::new(tokio::spawn(async move {
            let ending = tokio::select! {
                biased;
                () = exit_monitor.wait_for_exit() => Ending::Died,
                ending = end_condition => ending,
            };
            let state = &mut *job.state.lock();
            if let Some(endpoint) = state.endpoints.get_mut(number)
                && endpoint.state() == EndpointState::Attached
            {
                endpoint.set_end_cause(EndCause::Disconnect);
            }
            job.end_endpoint_locked(state, number, ending);
        })));
    }

    /// Ends an endpoint as `ending`, unless it has recorded its own ending.
    pub(crate) fn end_endpoint(self: &Arc<Self>, number: EndpointNumber, ending: Ending) {
        self.end_endpoint_locked(&mut self.state.lock(), number, ending);
    }

    /// Evicts the job: every endpoint ends as if its process had died. Returns how many had not
    /// ended.
    pub(in crate::job) fn evict_endpoints(self: &Arc<Self>) -> usize {
        let state = &mut *self.state.lock();
        state.segment().inspect(|segment| segment.header().mark_evicted());
        let live_count = state.endpoints.live_count();
        let numbers: Vec<_> = state.endpoints.iter().map(|(number, _)| number).collect();
        for number in numbers {
            self.end_endpoint_locked(state, number, Ending::Died);
        }
        live_count
    }

    fn end_endpoint_locked(
        self: &Arc<Self>,
        state: &mut JobState,
        number: EndpointNumber,
        mut ending: Ending,
    ) {
        let Some(endpoint) = state.endpoints.get_mut(number) else { return };
        let (previous_state, slot) = (endpoint.state(), endpoint.slot());
        if matches!(previous_state, EndpointState::Draining(_)) {
            return;
        }
        endpoint.end_session();
        if previous_state == EndpointState::Reserved {
            // It has memories only if its hand-off failed.
            self.release_endpoint(state, number);
            return self.close_job_if_empty(state);
        }
        let (job, engines) = (self.instance(), &self.dependencies.engines);
        if let Some(segment) = state.memory.as_ref().map(|memory| memory.segment()) {
            let member = segment.member(slot);
            if member.get_active_endpoint() != Some(number) {
                endpoint.set_end_cause(EndCause::Endpoint);
            }
            ending = member.record_ending(number, ending);
            add_member_counts(&mut state.totals, member);
            segment.header().set_member_count(state.endpoints.member_count() as u32 - 1);
            segment.header().record_change();
            self.wake_needed.notify_one();
        } else if self.dependencies.liveness_locks.has_closed(job, number) {
            ending = Ending::Left;
        }
        engines.broadcast_command(|| EngineCommand::EndPort { job, number, ending });
        state.endpoints.set_state(number, EndpointState::Draining(engines.engine_count()));
        self.record_rank_end(state, number, ending);
        self.dependencies.journal.remove(Key::Endpoint(job, number));
        self.dependencies.liveness_locks.remove(job, number);
        if previous_state == EndpointState::ResumePending {
            // The engines never had its port, and so send no `PortDrained`.
            self.clear_resume_pending_if_done(state);
            self.release_endpoint(state, number);
            if state.memory.is_none() {
                state.deferred_endings.insert(number, (slot, ending));
            }
        }
        self.close_job_if_empty(state);
    }

    fn record_rank_end(&self, state: &mut JobState, rank: EndpointNumber, ending: Ending) {
        let (has_segment, host) = (state.memory.is_some(), self.dependencies.node.host());
        if self.spec.ranked.is_some()
            && state.ranks.record_rank_end(rank, ending, has_segment, host)
        {
            self.publish_outcomes(state);
            self.report_needed.notify_one();
        }
    }

    /// Ends a restored endpoint that has recorded in the segment that it closed or timed out, or
    /// whose eviction an earlier service has begun.
    pub(crate) fn end_endpoint_if_recorded(self: &Arc<Self>, number: EndpointNumber) {
        self.end_if_recorded_locked(&mut self.state.lock(), number);
    }

    fn end_if_recorded_locked(self: &Arc<Self>, state: &mut JobState, number: EndpointNumber) {
        if let (Some(segment), Some(endpoint)) = (state.segment(), state.endpoints.get(number))
            && endpoint.state() == EndpointState::ResumePending
            && (segment.member(endpoint.slot()).get_active_endpoint() != Some(number)
                || segment.header().is_evicted())
        {
            self.end_endpoint_locked(state, number, Ending::Died);
        }
    }

    /// Reconciles a segment that has just been restored with the endings on either side.
    pub(super) fn apply_deferred_endings(self: &Arc<Self>, state: &mut JobState) {
        let segment = state.segment().expect(CHECKED_BY_CALLER).clone();
        for (number, (slot, ending)) in std::mem::take(&mut state.deferred_endings) {
            let ending = segment.member(slot).record_ending(number, ending);
            self.record_rank_end(state, number, ending);
        }
        // An earlier service may have removed an endpoint, and ended before it had the segment.
        // During the bootstrap, an unknown rank has had no hand-off, and may attach again.
        if self.spec.ranked.is_none() || !state.ranks.is_bootstrapping() {
            for member in segment.used_members() {
                let number = member.get_active_endpoint();
                if let Some(number) = number.filter(|&number| state.endpoints.get(number).is_none())
                {
                    self.record_rank_end(state, number, member.record_ending(number, Ending::Died));
                    segment.header().record_change();
                }
            }
        }
        let numbers: Vec<_> = state.endpoints.iter().map(|(number, _)| number).collect();
        numbers.into_iter().for_each(|number| self.end_if_recorded_locked(state, number));
    }

    /// Records that one engine no longer accesses the regions of an ended endpoint. Its session
    /// stays open until none does, because a client whose session has closed returns the buffers of
    /// its pending operations to the program.
    pub(crate) fn handle_accesses_ended(&self, number: EndpointNumber) {
        if let Some(endpoint) = self.state.lock().endpoints.get_mut(number) {
            endpoint.count_idle_engine(self.dependencies.engines.engine_count());
        }
    }

    /// Records that one engine has delivered everything that an ended endpoint submitted.
    pub(crate) fn handle_port_drained(self: &Arc<Self>, number: EndpointNumber) {
        let state = &mut *self.state.lock();
        match state.endpoints.get_state(number) {
            Some(EndpointState::Draining(1)) => {
                self.release_endpoint(state, number);
                self.close_job_if_empty(state);
            }
            Some(EndpointState::Draining(engine_count)) => {
                state.endpoints.set_state(number, EndpointState::Draining(engine_count - 1));
            }
            _ => {}
        }
    }

    /// Frees the slot and the memory of an endpoint that no engine has. The last endpoint's memory
    /// is freed with the segment.
    fn release_endpoint(&self, state: &mut JobState, number: EndpointNumber) {
        if let Some(endpoint) = state.endpoints.remove(number)
            && !state.endpoints.is_empty()
        {
            let files =
                state.segment().map(|segment| segment.areas().remove_files(endpoint.area()));
            self.areas.start_reclaim(endpoint.into_pending_reclaim(), files.unwrap_or_default());
        }
    }
}
