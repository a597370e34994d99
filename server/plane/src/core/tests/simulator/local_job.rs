//! The control plane's model of one job on one node. It follows `server/src/job/lifecycle.rs`.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{EventfdFlags, eventfd};
use trunkline::simulation::SimulatedEndpoint;
use trunkline_proto::address::{Address, Contact};
use trunkline_proto::grpc::{AttachReply, ClientSettings};
use trunkline_proto::ids::{AreaId, EndpointId, EndpointNumber, JobInstance, NodeId, Slot};
use trunkline_proto::shm::{
    AreaTable, Ending, JobKind, Member, Phase, RankLocation, Segment, Shared,
};

use super::super::stepped_engine::SteppedEngine;
use super::session::{SessionHandle, SimulatedConnection};
use crate::core::{EngineCommand, NewJob, NewPort, Share};

const UID: u32 = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum PortState {
    Attached,
    ResumePending,
    /// It has ended, and this many engines have yet to drain it.
    Draining(usize),
    /// It ended while the service did not have the segment.
    EndingUnrecorded,
    Released,
}

/// An endpoint. Its index in [`LocalJob::endpoints`] is its slot and its area.
struct LocalEndpoint {
    number: EndpointNumber,
    state: PortState,
    session: SessionHandle,
}

/// What a process holds after an attach.
pub(super) struct AttachedProcess {
    pub(super) endpoint: SimulatedEndpoint,
    pub(super) session: SessionHandle,
    pub(super) member: Shared<Member>,
}

pub(super) struct LocalJob {
    node: NodeId,
    instance: JobInstance,
    segment: Arc<Segment>,
    /// One for each engine. `None` while the engines do not have the job.
    doorbells: Option<Arc<[OwnedFd]>>,
    endpoints: Vec<LocalEndpoint>,
    /// The first rank of this node that died or was lost.
    first_failure: Option<(EndpointNumber, Ending)>,
}

fn broadcast_command(engines: &mut [SteppedEngine], build_command: impl Fn() -> EngineCommand) {
    engines.iter_mut().for_each(|engine| engine.send_command(build_command()));
}

impl LocalJob {
    pub(super) fn new(node: NodeId, instance: JobInstance, kind: JobKind) -> Self {
        let segment = Arc::new(Segment::create(kind).unwrap());
        if kind == JobKind::Open {
            segment.header().start(0);
        }
        Self {
            node,
            instance,
            segment,
            doorbells: None,
            endpoints: Vec::new(),
            first_failure: None,
        }
    }

    pub(super) fn instance(&self) -> JobInstance {
        self.instance
    }

    pub(super) fn first_failure(&self) -> Option<(EndpointNumber, Ending)> {
        self.first_failure
    }

    /// Attaches a new endpoint. An open job ignores `rank`.
    pub(super) fn attach_process(
        &mut self,
        job_name: &str,
        rank: usize,
        settings: ClientSettings,
        engines: &mut [SteppedEngine],
    ) -> AttachedProcess {
        let (index, doorbells) = (self.endpoints.len(), self.install_segment(engines));
        let (slot, area) = (Slot(index as u32), AreaId(index as u32));
        let number = match self.segment.job_kind() {
            JobKind::Open => EndpointNumber::open(slot, area),
            JobKind::Ranked(_) => EndpointNumber(rank as u32),
        };
        self.segment.areas().add_file(area, AreaTable::create_file(0).unwrap().into()).unwrap();
        self.segment.member(slot).activate(number, area);
        self.segment.header().slots_used.fetch_max(slot.0 + 1, Relaxed);
        let session = SessionHandle::default();
        session.lock().is_service_listening = true;
        let state = PortState::Attached;
        self.endpoints.push(LocalEndpoint { number, state, session: session.clone() });
        self.add_ports(index, 0, engines);
        let id = EndpointId { node: self.node, job: self.instance, number };
        let reply = AttachReply {
            address: Address::new(id, Contact::default()).to_bytes().into(),
            slot: slot.0,
            area: area.0,
            engines: engines.len() as u32,
            settings: Some(settings),
            ..AttachReply::default()
        };
        let restart_timeout = std::time::Duration::from_millis(settings.restart_timeout_ms);
        let connection = SimulatedConnection::new(session.clone(), doorbells, restart_timeout);
        let endpoint =
            SimulatedEndpoint::new(job_name, self.segment.clone(), &reply, Box::new(connection));
        let member = self.segment.members().project(|members| &members[index]);
        AttachedProcess { endpoint: endpoint.unwrap(), session, member }
    }

    /// Adds the job to the engines unless they have it, and returns its doorbells.
    fn install_segment(&mut self, engines: &mut [SteppedEngine]) -> Arc<[OwnedFd]> {
        if let Some(doorbells) = &self.doorbells {
            return doorbells.clone();
        }
        let (job, segment) = (self.instance, self.segment.clone());
        let new_job = NewJob { job, segment, uid: UID, share: Share::default() };
        broadcast_command(engines, || EngineCommand::AddJob(new_job.clone()));
        for (slot, endpoint) in (0..).map(Slot).zip(&mut self.endpoints) {
            if endpoint.state == PortState::EndingUnrecorded {
                self.segment.member(slot).record_ending(endpoint.number, Ending::Died);
                endpoint.state = PortState::Released;
            }
        }
        self.notify_members();
        let create_doorbell =
            |_| eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC).unwrap();
        self.doorbells.insert((0..engines.len()).map(create_doorbell).collect()).clone()
    }

    fn add_ports(&mut self, index: usize, lost_peers: u32, engines: &mut [SteppedEngine]) {
        let (endpoint, area) = (&mut self.endpoints[index], AreaId(index as u32));
        let port = NewPort {
            job: self.instance,
            number: endpoint.number,
            slot: Slot(index as u32),
            area,
            memory: self.segment.areas().map_area(area).unwrap(),
            lost_peers,
        };
        broadcast_command(engines, || EngineCommand::AddPort(port.clone()));
        (endpoint.state, endpoint.session.lock().is_attached) = (PortState::Attached, true);
        self.publish_member_count();
    }

    fn count_endpoints(&self, state: PortState) -> usize {
        self.endpoints.iter().filter(|endpoint| endpoint.state == state).count()
    }

    fn publish_member_count(&self) {
        let count = self.count_endpoints(PortState::Attached)
            + self.count_endpoints(PortState::ResumePending);
        self.segment.header().set_member_count(count as u32);
    }

    fn notify_members(&self) {
        self.segment.header().record_change();
        self.segment.used_members().iter().for_each(|member| member.wake_flag.wake());
    }

    fn publish_resume_pending(&self, engines: &mut [SteppedEngine]) {
        let (job, is_pending) = (self.instance, self.count_endpoints(PortState::ResumePending) > 0);
        broadcast_command(engines, || EngineCommand::SetResumePending { job, is_pending });
    }

    /// Passes writes to the job's eventfds on to the engines.
    pub(super) fn poll_doorbells(&self, engines: &mut [SteppedEngine]) {
        for (engine, doorbell) in
            engines.iter_mut().zip(self.doorbells.iter().flat_map(|doorbells| &**doorbells))
        {
            if rustix::io::read(doorbell, &mut [0; 8]).is_ok() {
                engine.signal_doorbell(self.instance);
            }
        }
    }

    /// Handles resume requests, disconnects and process exits. Returns whether there were any.
    pub(super) fn serve_sessions(&mut self, engines: &mut [SteppedEngine]) -> bool {
        let mut has_changed = false;
        for index in 0..self.endpoints.len() {
            let endpoint = &self.endpoints[index];
            if !matches!(endpoint.state, PortState::Attached | PortState::ResumePending) {
                continue;
            }
            let mut session = endpoint.session.lock();
            let (ending, has_exited) = (session.ending, session.has_process_exited);
            let resume_request = session.resume_request.take();
            drop(session);
            if ending.is_some_and(|ending| ending != Ending::Left) {
                // The client passes the segment, in which it has recorded its ending. One that has
                // closed may have exited, and left only its liveness lock.
                self.install_segment(engines);
            }
            if ending.is_some() || has_exited {
                self.end_endpoint(index, ending.unwrap_or(Ending::Died), engines);
            } else if let Some(lost_peer_count) = resume_request {
                let doorbells = self.install_segment(engines);
                self.add_ports(index, lost_peer_count, engines);
                self.endpoints[index].session.lock().resume_reply = Some(doorbells);
                self.publish_resume_pending(engines);
            } else {
                continue;
            }
            has_changed = true;
        }
        has_changed
    }

    fn end_endpoint(&mut self, index: usize, mut ending: Ending, engines: &mut [SteppedEngine]) {
        let (job, endpoint) = (self.instance, &mut self.endpoints[index]);
        let number = endpoint.number;
        endpoint.state = match endpoint.state {
            PortState::Attached => PortState::Draining(engines.len()),
            _ if self.doorbells.is_some() => PortState::Released,
            _ => PortState::EndingUnrecorded,
        };
        if self.doorbells.is_some() {
            ending = self.segment.member(Slot(index as u32)).record_ending(number, ending);
            self.publish_member_count();
            self.notify_members();
        }
        broadcast_command(engines, || EngineCommand::EndPort { job, number, ending });
        if ending != Ending::Left && job.is_ranked() {
            self.first_failure.get_or_insert((number, ending));
        }
        self.publish_resume_pending(engines);
        self.remove_job_if_empty(engines);
    }

    pub(super) fn handle_port_drained(
        &mut self,
        number: EndpointNumber,
        engines: &mut [SteppedEngine],
    ) {
        let endpoint =
            self.endpoints.iter_mut().find(|endpoint| endpoint.number == number).unwrap();
        endpoint.state = match endpoint.state {
            PortState::Draining(1) => PortState::Released,
            PortState::Draining(engine_count) => PortState::Draining(engine_count - 1),
            _ => panic!("endpoint {number} has drained, but is not draining"),
        };
        self.remove_job_if_empty(engines);
    }

    fn remove_job_if_empty(&mut self, engines: &mut [SteppedEngine]) {
        if self.count_endpoints(PortState::Released) == self.endpoints.len()
            && self.doorbells.take().is_some()
        {
            broadcast_command(engines, || EngineCommand::RemoveJob(self.instance));
        }
    }

    /// Keeps only what the journal holds.
    pub(super) fn handle_service_exit(&mut self) {
        self.doorbells = None;
        for endpoint in &mut self.endpoints {
            let mut session = endpoint.session.lock();
            (session.is_service_listening, session.is_attached) = (false, false);
            session.resume_request = None;
            endpoint.state = match endpoint.state {
                PortState::Attached => PortState::ResumePending,
                PortState::Draining(_) => PortState::Released,
                state => state,
            };
        }
    }

    pub(super) fn handle_service_start(&self, engines: &mut [SteppedEngine]) {
        self.endpoints
            .iter()
            .for_each(|endpoint| endpoint.session.lock().is_service_listening = true);
        self.publish_resume_pending(engines);
    }

    /// Starts a ranked job whose ranks have `addresses`. Returns whether this call did.
    pub(super) fn publish_placement(&self, addresses: &[Address]) -> bool {
        if self.doorbells.is_none() || self.segment.header().phase() != Phase::Bootstrapping {
            return false;
        }
        let mut nodes = Vec::new();
        for (rank, address) in (0..).zip(addresses) {
            let node = address.id().node;
            let node_index =
                nodes.iter().position(|&other_node| other_node == node).unwrap_or_else(|| {
                    self.segment.set_node(nodes.len() as u32, address);
                    nodes.push(node);
                    nodes.len() - 1
                });
            let location = match self.endpoints.iter().position(|local| local.number.0 == rank) {
                Some(slot) => RankLocation::Local(Slot(slot as u32)),
                None => RankLocation::Remote(node_index as u32),
            };
            self.segment.set_location(rank, location);
        }
        self.segment.header().start(nodes.len() as u32);
        self.notify_members();
        true
    }

    /// Reports the job's first failed rank, on any node. Returns whether this call did.
    pub(super) fn publish_failure(&self, (rank, ending): (EndpointNumber, Ending)) -> bool {
        let header = self.segment.header();
        if self.doorbells.is_none() || header.first_failed_rank().is_some() {
            return false;
        }
        match ending {
            Ending::Lost => header.report_loss(rank, "it has lost its service"),
            _ => header.report_death(rank),
        }
        self.notify_members();
        true
    }
}
