//! [`Job`] owns one job's state on this node. This file has the transitions of the job as a whole;
//! those of a single endpoint are in `endpoint_lifecycle.rs`.
//!
//! A job is created with a segment, or restored without one until an endpoint passes it back. It
//! *closes* when its last endpoint has drained, and *finishes* when the engines have removed it
//! and its root has the final report. Every transition updates the journal before it returns.

#[path = "endpoint_lifecycle.rs"]
mod endpoint_lifecycle;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc};
use tokio_util::task::AbortOnDropHandle;
use trunkline_proto::address::Address;
use trunkline_proto::grpc::journal_entry::Record;
use trunkline_proto::grpc::{BootstrapStatus, JobRecord, JobStatus};
use trunkline_proto::ids::{AreaId, EndpointNumber, JobInstance, Slot};
use trunkline_proto::shm::{Ending, MemoryFile, Segment};

pub(crate) use self::endpoint_lifecycle::Session;
use super::area_pool::AreaPool;
use super::endpoint_table::{EndpointTable, Reservation};
use super::index::JobIndex;
use super::liveness::LivenessLocks;
use super::memory::JobMemory;
use super::rank_state::RankState;
use super::spec::{JobKey, JobSpec};
use crate::core::{EngineCommand, JobReport, NewJob, Share};
use crate::counters::{add_engine_counts, add_job_counts};
use crate::engine_pool::{EnginePool, compute_share};
use crate::journal::{Journal, Key};
use crate::limits::{BlockingCalls, Budgets};
use crate::node::NodeContext;

/// The delay between two rounds of wake-ups, for each endpoint that a round wakes. Without it, the
/// exits of n ranks would cost n x n wake-ups.
const WAKE_DELAY_PER_ENDPOINT: Duration = Duration::from_micros(100);

/// What a job reports to the layers above it.
pub(crate) enum JobEvent {
    /// A ranked job must be reported to its root, until [`Job::finish_reporting`].
    ReportingRequested(Arc<Job>),
    /// The placement is in the segment. A job with `preconnect` now waits for
    /// [`Job::finish_preconnect`].
    Placed { job: Arc<Job>, remote_nodes: Vec<Address> },
    /// The job holds no more resources, and can be removed from the registry.
    Finished(Arc<Job>),
}

/// The lower layers that every job uses.
pub(super) struct JobDependencies {
    pub node: Arc<NodeContext>,
    pub engines: Arc<EnginePool>,
    pub journal: Arc<Journal>,
    pub budgets: Arc<Budgets>,
    pub blocking_calls: Arc<BlockingCalls>,
    pub liveness_locks: LivenessLocks,
    pub index: JobIndex,
    pub events: mpsc::UnboundedSender<JobEvent>,
}

pub(crate) struct Job {
    spec: JobSpec,
    start_time: Instant,
    dependencies: Arc<JobDependencies>,
    areas: Arc<AreaPool>,
    /// Signalled when the state that the root receives has changed.
    report_needed: Notify,
    /// Signalled when the segment has changed, so that the endpoints must be woken.
    wake_needed: Notify,
    state: Mutex<JobState>,
}

/// Other modules read it through [`Job::lock_state`]. Only [`Job`] changes it.
#[derive(Default)]
pub(crate) struct JobState {
    /// `None` after a restart until an endpoint passes the segment back, and once closed.
    memory: Option<JobMemory>,
    wake_task: Option<AbortOnDropHandle<()>>,
    segment_inode: u64,
    endpoints: EndpointTable,
    ranks: RankState,
    /// Endpoints that ended while `memory` was `None`.
    deferred_endings: BTreeMap<EndpointNumber, (Slot, Ending)>,
    /// The counters of ended endpoints, and of the engines that have removed the job.
    totals: JobStatus,
    /// Whether the root has yet to receive the final report.
    is_reporting: bool,
    /// Set when the job closes: the engines that have yet to remove it.
    closing_engine_count: Option<usize>,
    /// The segment, until they all have.
    closing_segment: Option<Arc<Segment>>,
    /// `None` once the job has finished.
    reservation: Option<Reservation>,
}

impl JobState {
    pub(crate) fn segment(&self) -> Option<&Arc<Segment>> {
        self.memory.as_ref().map(JobMemory::segment)
    }

    pub(super) fn segment_inode(&self) -> u64 {
        self.segment_inode
    }

    pub(crate) fn endpoints(&self) -> &EndpointTable {
        &self.endpoints
    }

    pub(crate) fn ranks(&self) -> &RankState {
        &self.ranks
    }

    pub(crate) fn totals(&self) -> &JobStatus {
        &self.totals
    }

    pub(crate) fn closing_engine_count(&self) -> Option<usize> {
        self.closing_engine_count
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closing_engine_count.is_some()
    }
}

impl Job {
    fn new(dependencies: Arc<JobDependencies>, spec: JobSpec, state: JobState) -> Arc<Self> {
        Arc::new(Self {
            areas: Arc::new(AreaPool::new(spec.key.uid, dependencies.blocking_calls.clone())),
            spec,
            start_time: Instant::now(),
            dependencies,
            report_needed: Notify::new(),
            wake_needed: Notify::new(),
            state: Mutex::new(state),
        })
    }

    /// Creates a joinable job with a new segment.
    pub(super) fn create(
        dependencies: Arc<JobDependencies>,
        spec: JobSpec,
        reservation: Reservation,
    ) -> io::Result<Arc<Self>> {
        let segment = Segment::create(spec.get_kind())?;
        if spec.ranked.is_none() {
            segment.header().start(0);
        }
        let state = JobState { reservation: Some(reservation), ..JobState::default() };
        let job = Self::new(dependencies, spec, state);
        let mut state = job.state.lock();
        job.install_segment(&mut state, segment)?;
        job.write_record(&state);
        job.request_reporting(&mut state);
        drop(state);
        job.dependencies.index.insert_joinable_job(&job.spec);
        Ok(job)
    }

    /// Recreates a job of a previous service. The caller restores its endpoints, and then calls
    /// [`finish_restore`](Self::finish_restore).
    pub(super) fn restore(
        dependencies: Arc<JobDependencies>,
        spec: JobSpec,
        reservation: Reservation,
        record: &JobRecord,
    ) -> Arc<Self> {
        let state = JobState {
            segment_inode: record.segment_inode,
            ranks: RankState::from_record(record),
            reservation: Some(reservation),
            ..JobState::default()
        };
        let job = Self::new(dependencies, spec, state);
        job.areas.set_next_area(AreaId(record.next_area));
        job
    }

    pub(super) fn finish_restore(self: &Arc<Self>) {
        let state = &mut *self.state.lock();
        if state.endpoints.has_pending_resume() {
            self.set_resume_pending(true);
        }
        if self.spec.ranked.is_some() && state.ranks.is_bootstrapping() {
            self.dependencies.index.insert_joinable_job(&self.spec);
        }
        self.request_reporting(state);
        self.close_job_if_empty(state);
    }

    pub(crate) fn spec(&self) -> &JobSpec {
        &self.spec
    }

    pub(crate) fn instance(&self) -> JobInstance {
        self.spec.instance
    }

    pub(crate) fn key(&self) -> &JobKey {
        &self.spec.key
    }

    pub(crate) fn start_time(&self) -> Instant {
        self.start_time
    }

    pub(crate) fn report_needed(&self) -> &Notify {
        &self.report_needed
    }

    /// The lock is not reentrant: drop the guard before calling a method that changes the job.
    pub(crate) fn lock_state(&self) -> MutexGuard<'_, JobState> {
        self.state.lock()
    }

    /// Counts bytes on its direct connections.
    pub(crate) fn add_direct_traffic(&self, sent_bytes: u64, received_bytes: u64) {
        let totals = &mut self.state.lock().totals;
        totals.direct_sent_bytes += sent_bytes;
        totals.direct_received_bytes += received_bytes;
    }

    /// Takes over the counters of another part of the same MPI job, which has finished.
    pub(super) fn add_totals(&self, totals: &JobStatus) {
        add_job_counts(&mut self.state.lock().totals, totals);
    }

    pub(crate) fn get_share(&self) -> Share {
        compute_share(&self.dependencies.node.config(), self.key().uid, &self.key().name)
    }

    /// Sends the share that the current settings give the job to the engines.
    pub(crate) fn update_share(&self) {
        let (job, share) = (self.instance(), self.get_share());
        self.dependencies
            .engines
            .broadcast_command(|| EngineCommand::SetShare { job, share: share.clone() });
    }

    /// Validates the segment that an endpoint passes. After a restart, the first restores it.
    pub(crate) fn restore_segment(self: &Arc<Self>, file: Option<MemoryFile>) -> io::Result<()> {
        let state = &mut *self.state.lock();
        let inode = state.segment_inode;
        let Some(file) = file.filter(|file| file.inode() == inode) else {
            return Err(io::Error::other(format!(
                "an endpoint must pass its own job's segment, the memfd with inode {inode}"
            )));
        };
        if state.is_closed() {
            return Err(io::Error::other(format!("job {:?} has ended", self.key().name)));
        }
        if state.memory.is_some() {
            return Ok(());
        }
        self.install_segment(state, Segment::open(file, self.spec.get_kind())?)?;
        self.apply_deferred_endings(state);
        if self.spec.ranked.is_some() {
            self.publish_ranks(state);
        } else if state.endpoints.live_count() > 0
            && self.dependencies.index.find_joinable_job(self.key()).is_none()
        {
            self.dependencies.index.insert_joinable_job(&self.spec);
        }
        self.wake_needed.notify_one();
        Ok(())
    }

    /// Takes ownership of `segment`, and adds the job to the engines.
    fn install_segment(self: &Arc<Self>, state: &mut JobState, segment: Segment) -> io::Result<()> {
        let (JobDependencies { engines, budgets, .. }, uid) = (&*self.dependencies, self.key().uid);
        budgets.limit_transfer_mappings(uid, &segment);
        let memory = JobMemory::new(segment, engines.engine_count())?;
        let segment = memory.segment().clone();
        state.segment_inode = segment.inode();
        let job =
            NewJob { job: self.instance(), segment: segment.clone(), uid, share: self.get_share() };
        engines.add_job(&job, memory.doorbells());
        let wake_task = tokio::spawn(self.clone().run_wake_loop(segment));
        state.wake_task = Some(AbortOnDropHandle::new(wake_task));
        state.memory = Some(memory);
        Ok(())
    }

    async fn run_wake_loop(self: Arc<Self>, segment: Arc<Segment>) {
        loop {
            self.wake_needed.notified().await;
            segment.header().record_change();
            let slots = self.state.lock().endpoints.list_member_slots();
            slots.iter().for_each(|slot| segment.member(*slot).wake_flag.wake());
            tokio::time::sleep(WAKE_DELAY_PER_ENDPOINT * slots.len() as u32).await;
        }
    }

    /// While a resume is pending, the engines do not report unknown endpoints as ended.
    fn set_resume_pending(&self, is_pending: bool) {
        let job = self.instance();
        self.dependencies
            .engines
            .broadcast_command(|| EngineCommand::SetResumePending { job, is_pending });
    }

    fn send_event(&self, event: JobEvent) {
        // The receiver is dropped only when the service stops.
        let _ = self.dependencies.events.send(event);
    }

    fn write_record(&self, state: &JobState) {
        // A finished job stays in the registry until its event is handled, and has no record.
        if state.reservation.is_none() {
            return;
        }
        let peer_address = self.dependencies.node.identity().peer_address;
        let record = JobRecord {
            uid: self.key().uid,
            name: self.key().name.clone(),
            size: self.spec.get_kind().rank_count(),
            root: self.spec.ranked.as_ref().map(|ranked| ranked.root.clone()).unwrap_or_default(),
            preconnect: self.spec.needs_preconnect(),
            segment_inode: state.segment_inode,
            next_area: self.areas.next_area().0,
            peer_port: peer_address.map_or(0, |address| address.port().into()),
            is_placed: state.ranks.is_placed(),
            first_failure: state.ranks.local_failure().cloned(),
            launch: Some(self.spec.launch.clone()),
            bootstrap_status: Some(state.ranks.status().clone()),
        };
        self.dependencies.journal.put(Key::Job(self.instance()), Record::Job(record));
    }

    fn request_reporting(self: &Arc<Self>, state: &mut JobState) {
        if self.spec.ranked.is_some() {
            state.is_reporting = true;
            self.send_event(JobEvent::ReportingRequested(self.clone()));
        }
    }

    /// Records that no more reports will be sent to the root.
    pub(crate) fn finish_reporting(self: &Arc<Self>) {
        let state = &mut *self.state.lock();
        state.is_reporting = false;
        self.finish_job_if_done(state);
    }

    pub(crate) fn set_report_error(&self, error: Option<String>) {
        self.state.lock().ranks.set_report_error(error);
    }

    /// Merges a status from the root, and publishes it to the ranks. An open job ignores it.
    pub(crate) fn apply_bootstrap_status(self: &Arc<Self>, status: BootstrapStatus) {
        if self.spec.ranked.is_some() {
            let state = &mut *self.state.lock();
            state.ranks.merge_status(status);
            self.publish_ranks(state);
        }
    }

    /// Records a failure through `update`, and publishes it to the ranks and the journal.
    pub(crate) fn update_ranks(&self, update: impl FnOnce(&mut RankState)) {
        let state = &mut *self.state.lock();
        update(&mut state.ranks);
        self.publish_outcomes(state);
    }

    /// Starts a job with `preconnect`, or fails it with the reason in `result`.
    pub(crate) fn finish_preconnect(&self, result: Result<(), String>) {
        let state = &mut *self.state.lock();
        if !state.is_closed() {
            match result {
                Ok(()) => self.start_ranks(state),
                Err(reason) => state.ranks.fail_bootstrap(reason),
            }
            self.publish_outcomes(state);
        }
    }

    /// Writes the placement and the outcomes to the segment, if the job has it.
    fn publish_ranks(self: &Arc<Self>, state: &mut JobState) {
        if let Some(memory) = &state.memory
            && let Some(remote_nodes) =
                state.ranks.apply_placement(memory.segment(), self.dependencies.node.id())
        {
            // A rank may close at once, which the next service must not take for a failed bootstrap.
            self.write_record(state);
            // Sent before the ranks start, so that it precedes their first trunk request.
            self.send_event(JobEvent::Placed { job: self.clone(), remote_nodes });
            if self.spec.needs_preconnect() {
                state.ranks.mark_preconnecting();
            } else {
                self.start_ranks(state);
            }
        }
        self.publish_outcomes(state);
    }

    fn start_ranks(&self, state: &mut JobState) {
        if let Some(memory) = &state.memory {
            state.ranks.start_job(memory.segment());
            self.wake_needed.notify_one();
        }
    }

    fn publish_outcomes(&self, state: &JobState) {
        if !state.ranks.is_bootstrapping() {
            self.dependencies.index.remove_joinable_job(&self.spec);
        }
        if let Some(segment) = state.segment()
            && state.ranks.write_outcomes(segment, &self.key().name)
        {
            self.wake_needed.notify_one();
        }
        self.write_record(state);
    }

    /// Removes the job from the engines once it has nothing more to deliver.
    fn close_job_if_empty(self: &Arc<Self>, state: &mut JobState) {
        let JobDependencies { engines, index, .. } = &*self.dependencies;
        if state.endpoints.live_count() == 0 {
            index.remove_joinable_job(&self.spec);
        }
        if !state.endpoints.is_empty() || state.is_closed() {
            return;
        }
        state.wake_task = None;
        state.closing_engine_count = Some(0);
        if let Some(memory) = state.memory.take() {
            state.closing_engine_count = Some(engines.engine_count());
            state.closing_segment = Some(memory.segment().clone());
            engines.broadcast_command(|| EngineCommand::RemoveJob(self.instance()));
        }
        self.report_needed.notify_one();
        self.finish_job_if_done(state);
    }

    /// Records that one engine has removed the job, with its final counters in `report`.
    pub(crate) fn handle_engine_removal(self: &Arc<Self>, report: &JobReport) {
        let state = &mut *self.state.lock();
        add_engine_counts(&mut state.totals, report);
        state.closing_engine_count = state.closing_engine_count.map(|count| count - 1);
        if state.closing_engine_count == Some(0) {
            // Freeing a segment's pages can be slow, so no engine may hold the last reference.
            let segment = state.closing_segment.take();
            let (blocking_calls, uid) = (self.dependencies.blocking_calls.clone(), self.key().uid);
            let drop_segment = || {
                drop(segment);
                Ok(())
            };
            tokio::spawn(async move { blocking_calls.run_on_segment(uid, drop_segment).await });
        }
        self.finish_job_if_done(state);
    }

    fn finish_job_if_done(self: &Arc<Self>, state: &mut JobState) {
        if state.closing_engine_count == Some(0)
            && !state.is_reporting
            && state.reservation.take().is_some()
        {
            self.dependencies.journal.remove(Key::Job(self.instance()));
            self.send_event(JobEvent::Finished(self.clone()));
        }
    }
}
