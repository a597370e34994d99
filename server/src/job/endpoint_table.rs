//! [`EndpointTable`] owns one job's endpoints on this node, and the slots that they occupy.

use std::collections::BTreeMap;
use std::sync::Arc;

use rangemap::RangeSet;
use tokio::net::UnixStream;
use tokio_util::task::AbortOnDropHandle;
use trunkline_proto::grpc::EndpointRecord;
use trunkline_proto::grpc::journal_entry::Record;
use trunkline_proto::ids::{AreaId, EndpointNumber, Slot};
use trunkline_proto::limits::{AREA_BYTES, MAX_RANKS, MAX_SLOTS};

use super::area_pool::{EndCause, PendingReclaim};
use super::index::{Token, TokenGuard};
use super::process::{ExitMonitor, ProcessId};
use crate::limits::{Charge, Charges, QuotaGuard, QuotaTable, Resource};
use crate::name_registry::PublishedName;
use crate::rank_set::RankSet;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum EndpointState {
    /// It has its token, and has not yet presented it for the hand-off.
    Reserved,
    /// It was attached to a previous service.
    ResumePending,
    Attached,
    /// It has ended, and this many engines are still delivering what it submitted.
    Draining(usize),
}

impl EndpointState {
    /// Whether the endpoint has received the segment, and has not ended.
    pub(crate) fn is_member(self) -> bool {
        matches!(self, Self::ResumePending | Self::Attached)
    }
}

/// What a job or an endpoint counts against its user's quota and budgets, until it is dropped.
pub(super) type Reservation = (QuotaGuard, Charges);

pub(crate) struct Endpoint {
    slot: Slot,
    area: AreaId,
    state: EndpointState,
    process: ProcessId,
    /// In an MPI job, the rank that its launcher gave the process.
    launch_rank: Option<u32>,
    exit_monitor: Arc<ExitMonitor>,
    token: Option<TokenGuard>,
    names: Vec<PublishedName>,
    region_quota: Option<QuotaGuard>,
    /// Waits for the endpoint's end, and serves its session.
    monitor_task: Option<AbortOnDropHandle<()>>,
    /// Keeps the session socket open after `monitor_task` has ended.
    session_socket: Option<Arc<UnixStream>>,
    /// Meaningful once it has ended.
    end_cause: EndCause,
    /// Once it has ended: how many engines have reported that their accesses have ended too.
    idle_engine_count: usize,
    /// The peers that it had marked as lost when it requested to resume.
    lost_peer_count: u32,
    /// One for the descriptor of each registered memory.
    memory_charges: Vec<Charge>,
    _quota: QuotaGuard,
    _mapping_charge: Charge,
}

impl Endpoint {
    pub(super) fn new(
        slot: Slot,
        area: AreaId,
        state: EndpointState,
        process: ProcessId,
        (quota, Charges { descriptors, mapping }): Reservation,
    ) -> Self {
        Self {
            slot,
            area,
            state,
            process,
            launch_rank: None,
            exit_monitor: Arc::new(ExitMonitor::new(process, descriptors)),
            token: None,
            names: Vec::new(),
            region_quota: None,
            monitor_task: None,
            session_socket: None,
            end_cause: EndCause::Service,
            idle_engine_count: 0,
            lost_peer_count: 0,
            memory_charges: Vec::new(),
            _quota: quota,
            _mapping_charge: mapping,
        }
    }

    pub(crate) fn slot(&self) -> Slot {
        self.slot
    }

    pub(super) fn area(&self) -> AreaId {
        self.area
    }

    pub(crate) fn state(&self) -> EndpointState {
        self.state
    }

    pub(crate) fn process(&self) -> ProcessId {
        self.process
    }

    pub(crate) fn launch_rank(&self) -> Option<u32> {
        self.launch_rank
    }

    pub(super) fn set_launch_rank(&mut self, rank: Option<u32>) {
        self.launch_rank = rank.filter(|rank| *rank < MAX_RANKS);
    }

    pub(super) fn exit_monitor(&self) -> &Arc<ExitMonitor> {
        &self.exit_monitor
    }

    pub(super) fn token(&self) -> Option<Token> {
        self.token.as_ref().map(TokenGuard::token)
    }

    /// Revokes the current token before it calls `register`, which may register the same one.
    pub(super) fn replace_token(&mut self, register: impl FnOnce() -> TokenGuard) {
        self.token = None;
        self.token = Some(register());
    }

    pub(super) fn lost_peer_count(&self) -> u32 {
        self.lost_peer_count
    }

    pub(super) fn set_lost_peer_count(&mut self, count: u32) {
        self.lost_peer_count = count;
    }

    pub(super) fn add_name(&mut self, name: PublishedName) {
        self.names.push(name);
    }

    pub(super) fn registered_memory_count(&self) -> usize {
        self.memory_charges.len()
    }

    pub(super) fn add_memory_charge(&mut self, charge: Charge) {
        self.memory_charges.push(charge);
    }

    pub(super) fn get_region_bytes(&self) -> u64 {
        self.region_quota.as_ref().map_or(0, |quota| quota.units() as u64)
    }

    /// Counts `bytes` of regions against user `uid`, in place of the previous amount.
    pub(super) fn set_region_bytes(&mut self, quotas: &QuotaTable, uid: u32, bytes: u64) {
        let bytes = bytes.min(AREA_BYTES) as usize;
        self.region_quota =
            (bytes > 0).then(|| quotas.acquire_unchecked(uid, Resource::RegionBytes, bytes));
    }

    /// Aborts the previous monitor task.
    pub(super) fn set_monitor_task(&mut self, task: AbortOnDropHandle<()>) {
        self.monitor_task = Some(task);
    }

    pub(super) fn set_end_cause(&mut self, cause: EndCause) {
        self.end_cause = cause;
    }

    pub(super) fn set_session_socket(&mut self, socket: Arc<UnixStream>) {
        self.session_socket = Some(socket);
    }

    /// Stops serving the session, which ends its direct connections; revokes the token; and
    /// unpublishes the names.
    pub(super) fn end_session(&mut self) {
        self.monitor_task = None;
        self.token = None;
        self.names.clear();
    }

    /// Closes the session socket at the last of `engine_count` calls.
    pub(super) fn count_idle_engine(&mut self, engine_count: usize) {
        self.idle_engine_count += 1;
        if self.idle_engine_count == engine_count {
            self.session_socket = None;
        }
    }

    pub(super) fn to_record(&self) -> Record {
        Record::Endpoint(EndpointRecord {
            slot: self.slot.0,
            area: self.area.0,
            pid: self.process.pid,
            start_ticks: self.process.start_ticks,
            names: self.names.iter().map(|name| name.as_str().into()).collect(),
            region_bytes: self.get_region_bytes(),
            registered_memory_count: self.registered_memory_count() as u32,
            rank: self.launch_rank,
            is_provisional: self.state == EndpointState::Reserved,
        })
    }

    pub(super) fn into_pending_reclaim(self) -> PendingReclaim {
        let Self { area, exit_monitor, end_cause, memory_charges, .. } = self;
        PendingReclaim { area, exit_monitor, cause: end_cause, _memory_charges: memory_charges }
    }
}

#[derive(Default)]
pub(crate) struct EndpointTable {
    endpoints: BTreeMap<EndpointNumber, Endpoint>,
    used_slots: RangeSet<u32>,
    /// The launch ranks of all endpoints that it has had.
    launch_ranks: RankSet,
    /// These three are maintained incrementally, as every attach and exit reads them.
    reserved_count: usize,
    resume_pending_count: usize,
    attached_count: usize,
}

impl EndpointTable {
    pub(super) fn find_free_slot(&self) -> Option<Slot> {
        self.used_slots.gaps(&(0..MAX_SLOTS)).next().map(|gap| Slot(gap.start))
    }

    pub(super) fn insert(&mut self, number: EndpointNumber, endpoint: Endpoint) {
        self.used_slots.insert(endpoint.slot.0..endpoint.slot.0 + 1);
        // The bound keeps a client from growing the set with endpoints that come and go.
        if self.launch_ranks.len() < MAX_SLOTS as usize {
            self.launch_ranks.extend(endpoint.launch_rank.map(|rank| rank..rank + 1));
        }
        self.adjust_count(endpoint.state, 1);
        self.endpoints.insert(number, endpoint);
    }

    pub(super) fn remove(&mut self, number: EndpointNumber) -> Option<Endpoint> {
        let endpoint = self.endpoints.remove(&number)?;
        self.used_slots.remove(endpoint.slot.0..endpoint.slot.0 + 1);
        self.adjust_count(endpoint.state, -1);
        Some(endpoint)
    }

    pub(super) fn set_state(&mut self, number: EndpointNumber, state: EndpointState) {
        if let Some(endpoint) = self.endpoints.get_mut(&number) {
            let previous_state = std::mem::replace(&mut endpoint.state, state);
            self.adjust_count(previous_state, -1);
            self.adjust_count(state, 1);
        }
    }

    fn adjust_count(&mut self, state: EndpointState, delta: isize) {
        let count = match state {
            EndpointState::Reserved => &mut self.reserved_count,
            EndpointState::ResumePending => &mut self.resume_pending_count,
            EndpointState::Attached => &mut self.attached_count,
            EndpointState::Draining(_) => return,
        };
        *count = count.wrapping_add_signed(delta);
    }

    pub(crate) fn get(&self, number: EndpointNumber) -> Option<&Endpoint> {
        self.endpoints.get(&number)
    }

    pub(super) fn get_mut(&mut self, number: EndpointNumber) -> Option<&mut Endpoint> {
        self.endpoints.get_mut(&number)
    }

    pub(crate) fn get_state(&self, number: EndpointNumber) -> Option<EndpointState> {
        self.get(number).map(Endpoint::state)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (EndpointNumber, &Endpoint)> {
        self.endpoints.iter().map(|(number, endpoint)| (*number, endpoint))
    }

    pub(crate) fn launch_ranks(&self) -> &RankSet {
        &self.launch_ranks
    }

    pub(super) fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }

    /// The number of endpoints that have not ended.
    pub(crate) fn live_count(&self) -> usize {
        self.reserved_count + self.member_count()
    }

    /// The number of endpoints that have received the segment and have not ended.
    pub(crate) fn member_count(&self) -> usize {
        self.resume_pending_count + self.attached_count
    }

    pub(crate) fn has_pending_resume(&self) -> bool {
        self.resume_pending_count > 0
    }

    pub(super) fn list_member_slots(&self) -> Vec<Slot> {
        let members = self.endpoints.values().filter(|endpoint| endpoint.state.is_member());
        members.map(Endpoint::slot).collect()
    }
}
