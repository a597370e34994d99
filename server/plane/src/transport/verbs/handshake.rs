//! The handshake: from two nodes' ports to connected, probed lanes. All of its steps may block.
//!
//! ```text
//! initiator                         responder
//! create_offer   --- ports -->      answer_offer: pairs the ports, makes a bulk lane for each
//! accept_answer  <-- routes ---
//!                --- routes -->     probe_routes: probes all at once, and keeps the best that work
//! apply_verdict  <-- routes, frame lanes ---
//!                --- frame lanes -->     connect_frame_lanes
//! ```
//!
//! A *repair* adds bulk lanes to a connection that is in use. It has no frame lanes, and so no last
//! step. A lane can be written on from its creation, but is granted only once it is active.
//!
//! The nodes may have different receive classes. The number of frame lanes is the smaller class
//! count, and each node backs them with its own largest classes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use trunkline_proto::Malformed;
use trunkline_proto::grpc::{RdmaFrameLane, RdmaLanes, RdmaOffer, RdmaRoute};

use super::adapters::Inventory;
use super::candidate::{Candidate, LocalQueuePair};
use super::classes::MAX_BUFFER_BYTES;
use super::command_queue::{CommandSender, VerbsCommand};
use super::connection::ConnectionSerial;
use super::lane::RdmaLane;
use super::layout::LaneRole;
use super::pairing::{self, MAX_ROUTES, Pairing, ProbeScope};
use super::path::{self, Path};
use super::rails::{BulkLaneId, BulkLaneState, RailSet};
use super::{Adapters, Error, Settings, parallel};
use crate::transport::{MIN_FRAME_BYTES, MIN_LARGEST_FRAME_BYTES};

/// Connected lanes, to be passed to [`add_connection`](crate::transport::Transport::add_connection)
/// on the engine that they were created for. Dropping them closes them.
pub struct Lanes {
    /// The longest frame that the peer takes on each lane.
    pub frame_bytes: Vec<usize>,
    /// The ports at both ends and the MTU, for the log.
    pub description: String,
    /// The bulk lanes, for status and repairs.
    pub rails: Arc<RailSet>,
    pub(super) peer_accepts_ring: bool,
    /// `None` once the transport has added the connection.
    pub(super) command_sender: Option<CommandSender>,
}

impl Drop for Lanes {
    fn drop(&mut self) {
        if let Some(command_sender) = &self.command_sender {
            command_sender.send(VerbsCommand::CancelPending(self.rails.serial));
        }
    }
}

/// One node's side of a handshake. Dropping it closes the lanes that it has not handed over.
pub struct Handshake {
    adapters: Arc<Adapters>,
    inventory: Arc<Inventory>,
    /// That of the local ports which have been paired.
    port_generation: u64,
    rails: Arc<RailSet>,
    /// `None` in a repair.
    lanes: Option<Lanes>,
    candidates: Vec<Candidate>,
    frame_lanes: Vec<LocalQueuePair>,
    /// The responder's view of the offer: its frame lanes, its limit on ports, and its paths.
    frame_lane_count: usize,
    max_ports: usize,
    pairing: Option<Pairing>,
    /// Whether a rail is missing, once the probes have been evaluated.
    is_incomplete: Option<bool>,
}

impl Drop for Handshake {
    fn drop(&mut self) {
        if !self.candidates.is_empty() {
            let ids = self.candidates.iter().map(|candidate| candidate.state.id).collect();
            self.send_command(VerbsCommand::AbandonLanes(self.rails.serial, ids));
        }
        self.rails.end_handshake(self.port_generation, self.is_incomplete);
    }
}

impl Adapters {
    /// The initiator's first step. With `is_exhaustive`, every path is probed.
    pub fn create_offer(&self, is_exhaustive: bool) -> Result<RdmaOffer, Error> {
        let inventory = self.get_inventory();
        Ok(RdmaOffer {
            ports: path::describe_ports(inventory.selection.require_ports()?, &self.settings),
            classes: self.sizing().classes.len() as u32,
            max_ports: self.settings.max_ports as u32,
            is_exhaustive,
            port_generation: inventory.generation,
        })
    }

    /// Begins a new connection, which `engine` will own.
    pub fn begin_handshake(self: &Arc<Self>, engine: usize) -> Handshake {
        let serial = ConnectionSerial(self.next_serial.fetch_add(1, Relaxed));
        let rails = Arc::new(RailSet::new(serial, engine));
        let command_sender = self.engines[engine].command_sender.clone();
        command_sender.send(VerbsCommand::AddPending(serial));
        let lanes = Lanes {
            frame_bytes: Vec::new(),
            description: String::new(),
            rails: rails.clone(),
            peer_accepts_ring: false,
            command_sender: Some(command_sender),
        };
        Handshake::new(self, rails, Some(lanes))
    }

    /// Begins a repair of `rails`, unless they are in a handshake already.
    pub fn begin_repair(self: &Arc<Self>, rails: &Arc<RailSet>) -> Option<Handshake> {
        rails.try_begin_handshake().then(|| Handshake::new(self, rails.clone(), None))
    }
}

impl Handshake {
    fn new(adapters: &Arc<Adapters>, rails: Arc<RailSet>, lanes: Option<Lanes>) -> Self {
        let inventory = adapters.get_inventory();
        Self {
            adapters: adapters.clone(),
            port_generation: inventory.generation,
            inventory,
            rails,
            lanes,
            candidates: Vec::new(),
            frame_lanes: Vec::new(),
            frame_lane_count: 0,
            max_ports: adapters.settings.max_ports,
            pairing: None,
            is_incomplete: None,
        }
    }

    /// The responder's first step.
    pub fn answer_offer(&mut self, offer: &RdmaOffer) -> Result<RdmaLanes, Error> {
        let history = &self.adapters.history;
        let scope = match offer.is_exhaustive {
            true => ProbeScope::All,
            false if history.take_first_handshake() => ProbeScope::Ties,
            false => ProbeScope::Best,
        };
        self.frame_lane_count = self.adapters.sizing().classes.len().min(offer.classes as usize);
        self.max_ports = self.max_ports.min(offer.max_ports as usize);
        let (ports, current) = (self.inventory.selection.require_ports()?, self.rails.list_paths());
        let mut pairing = pairing::pair_ports(
            ports,
            &offer.ports,
            &current,
            scope,
            history,
            &self.get_settings(),
        )?;
        let paths = std::mem::take(&mut pairing.candidates);
        let results: Vec<_> =
            paths.iter().map(|path| self.add_candidate(BulkLaneId(rand::random()), path)).collect();
        let failures = paths.iter().zip(&results).filter(|(_, result)| result.is_err());
        self.adapters.history.record_results(failures.map(|(path, _)| (path, false)));
        self.pairing = Some(pairing);
        self.require_path(
            !self.candidates.is_empty(),
            results.into_iter().filter_map(Result::err),
        )?;
        let routes = self.candidates.iter().map(Candidate::describe).collect();
        Ok(RdmaLanes { routes, offered_generation: offer.port_generation, ..RdmaLanes::default() })
    }

    /// The initiator's second step. A route that fails here is reported to the responder.
    pub fn accept_answer(&mut self, remote: &RdmaLanes) -> Result<RdmaLanes, Error> {
        if remote.routes.len() > MAX_ROUTES {
            return Err(Malformed::new("the number of routes", remote.routes.len()).into());
        }
        self.port_generation = self.port_generation.min(remote.offered_generation);
        let report_failure = |lane_id, error: Error| RdmaRoute {
            lane_id,
            failure: error.to_string(),
            ..RdmaRoute::default()
        };
        let (mut routes, mut tasks) = (Vec::new(), Vec::new());
        for route in &remote.routes {
            let ports = self.inventory.selection.require_ports()?;
            let path = Path::from_route(ports, route, &self.adapters.settings);
            match path.and_then(|path| self.add_candidate(BulkLaneId(route.lane_id), &path)) {
                Ok(Candidate { local, .. }) => {
                    let queue_pair = route.queue_pair;
                    tasks.push(move || local.connect(queue_pair));
                }
                Err(error) => routes.push(report_failure(route.lane_id, error)),
            }
        }
        let results = parallel::run_tasks(tasks, self.lanes.is_none());
        for (candidate, result) in self.candidates.iter().zip(results) {
            routes.push(match candidate.resolve_timeout(result) {
                Ok(()) => candidate.describe(),
                Err(error) => report_failure(candidate.state.id.0, error),
            });
        }
        Ok(RdmaLanes { routes, ..RdmaLanes::default() })
    }

    /// The responder's second step. It takes some seconds if every path drops packets.
    pub fn probe_routes(&mut self, remote: &RdmaLanes) -> Result<RdmaLanes, Error> {
        let tasks = self.candidates.iter().cloned().map(|candidate| {
            let route = remote.routes.iter().find(|it| it.lane_id == candidate.state.id.0).cloned();
            move || candidate.connect_and_probe(route)
        });
        let results = parallel::run_tasks(tasks.collect(), self.lanes.is_none());
        let (mut survivors, mut failures) = (Vec::new(), Vec::new());
        for (candidate, result) in self.candidates.iter().zip(results) {
            match candidate.resolve_timeout(result) {
                Ok(()) => survivors.push(&candidate.state),
                Err(error) => failures.push((&candidate.state.path, error)),
            }
        }
        self.adapters.history.record_results(failures.iter().map(|(path, _)| (*path, false)));
        let (current, paths) = (self.rails.list_paths(), survivors.iter().map(|it| &it.path));
        let indexes = pairing::select_lanes(&current, paths, &self.get_settings());
        let mut ids: Vec<_> = indexes.into_iter().map(|index| survivors[index].id).collect();
        let errors: Vec<_> = failures.into_iter().map(|(_, error)| error).collect();
        errors.iter().for_each(|error| tracing::debug!("an RDMA path is not used: {error}"));
        self.require_path(!ids.is_empty(), errors)?;
        let is_incomplete =
            self.pairing.as_ref().is_some_and(|pairing| ids.len() < pairing.possible_lane_count);
        if self.lanes.is_some() {
            self.move_frame_rail_first(&mut ids);
        }
        let routes = ids.iter().map(|id| RdmaRoute { lane_id: id.0, ..RdmaRoute::default() });
        let local = self.activate_lanes(&ids, self.frame_lane_count, is_incomplete)?;
        Ok(RdmaLanes { routes: routes.collect(), is_incomplete, ..local.unwrap_or_default() })
    }

    /// The initiator's last step. Its lanes are of use only if the responder's last step succeeds.
    pub fn apply_verdict(&mut self, remote: &RdmaLanes) -> Result<RdmaLanes, Error> {
        let ids: Vec<_> = remote.routes.iter().map(|route| BulkLaneId(route.lane_id)).collect();
        let local = self.activate_lanes(&ids, remote.frame_lanes.len(), remote.is_incomplete)?;
        if local.is_some() {
            self.connect_frame_lanes(remote)?;
        }
        Ok(local.unwrap_or_default())
    }

    /// The responder's last step.
    pub fn connect_frame_lanes(&mut self, remote: &RdmaLanes) -> Result<(), Error> {
        let count = remote.frame_lanes.len();
        let lanes = self.lanes.as_mut().filter(|_| count == self.frame_lanes.len());
        let lanes = lanes.ok_or(Malformed::new("the number of frame lanes", count))?;
        lanes.frame_bytes = validate_frame_sizes(remote)?;
        lanes.peer_accepts_ring = remote.takes_ring;
        let mut pairs = self.frame_lanes.iter().zip(&remote.frame_lanes);
        pairs.try_for_each(|(local, remote)| local.connect(remote.queue_pair))
    }

    /// The lanes of a new connection, after this node's last step. Panics in a repair.
    pub fn into_lanes(mut self) -> Lanes {
        self.lanes.take().expect("a repair has no lanes of its own")
    }

    fn get_settings(&self) -> Settings {
        Settings { max_ports: self.max_ports, ..self.adapters.settings.clone() }
    }

    fn send_command(&self, command: VerbsCommand) {
        self.adapters.engines[self.rails.engine].command_sender.send(command);
    }

    /// Fails with the most useful of `errors` if a new connection lacks a path.
    fn require_path(
        &self,
        has_path: bool,
        errors: impl IntoIterator<Item = Error>,
    ) -> Result<(), Error> {
        if has_path || self.lanes.is_none() {
            return Ok(());
        }
        let error = errors.into_iter().min_by_key(|error| !matches!(error, Error::Mtu { .. }));
        Err(Error::NoPath {
            reason: error.map_or("max_ports allows no port".into(), |error| error.to_string()),
            has_other_paths: self.pairing.as_ref().is_some_and(|pairing| pairing.has_other_paths),
        })
    }

    /// Spreads the frames of successive trunks over the fastest rails, preferably those with SRQs.
    fn move_frame_rail_first(&self, ids: &mut [BulkLaneId]) {
        let get_rank = |id: &BulkLaneId| {
            let path = &self.candidates.iter().find(|it| it.state.id == *id)?.state.path;
            let limits = &self.inventory.get_device(path.device).limits;
            Some((path.megabits_per_second(), limits.max_shared_receives > 0))
        };
        let best_rank = ids.iter().map(get_rank).max();
        let indexes = (0..ids.len()).filter(|&index| Some(get_rank(&ids[index])) == best_rank);
        let indexes: Vec<_> = indexes.collect();
        ids.swap(0, indexes[self.rails.serial.0 as usize % indexes.len()]);
    }

    fn create_lane(
        &self,
        path: &Path,
        role: LaneRole,
    ) -> Result<(RdmaLane, LocalQueuePair), Error> {
        let (device, adapters) = (self.inventory.get_device(path.device), &self.adapters);
        let engine = &adapters.engines[self.rails.engine];
        let lane = adapters.retry_with_eviction(|| {
            let queues = device.get_queues(engine, adapters.sizing())?;
            for kind in queues.layout.list_pools(role) {
                queues.initialize_pool(kind, &engine.command_sender)?;
            }
            let inline_bytes = if role.sends_inline() { device.find_inline_bytes(path) } else { 0 };
            RdmaLane::new(&queues, path, role, inline_bytes)
        })?;
        let local = LocalQueuePair::new(lane.queue_pair().clone(), path.clone());
        Ok((lane, local))
    }

    fn add_candidate(&mut self, id: BulkLaneId, path: &Path) -> Result<Candidate, Error> {
        let device = self.inventory.get_device(path.device);
        let probe_pages = self.adapters.retry_with_eviction(|| device.get_probe_pages())?;
        let (lane, local) = self.create_lane(path, LaneRole::Bulk)?;
        let state = Arc::new(BulkLaneState::new(id, path.clone()));
        self.send_command(VerbsCommand::AddBulkLane(
            self.rails.serial,
            Box::new(lane),
            state.clone(),
        ));
        self.candidates.push(Candidate { local, state, probe_pages });
        Ok(self.candidates[self.candidates.len() - 1].clone())
    }

    /// Keeps the candidates with `ids`, and closes the others. For a new connection, it also makes
    /// and returns the frame lanes, on the path of the first.
    fn activate_lanes(
        &mut self,
        ids: &[BulkLaneId],
        frame_lane_count: usize,
        is_incomplete: bool,
    ) -> Result<Option<RdmaLanes>, Error> {
        let take_state = |id: &BulkLaneId| {
            let candidate = self.candidates.iter().find(|candidate| candidate.state.id == *id);
            candidate.map(|it| it.state.clone()).ok_or(Malformed::new("the id of a route", id.0))
        };
        let states: Vec<_> = ids.iter().map(take_state).collect::<Result<_, _>>()?;
        let unused_ids = self.candidates.drain(..).map(|candidate| candidate.state.id);
        let unused_ids = unused_ids.filter(|id| !ids.contains(id)).collect();
        let (serial, active_ids) = (self.rails.serial, ids.to_vec());
        self.send_command(VerbsCommand::ActivateLanes { serial, active_ids, unused_ids });
        self.adapters.history.record_results(states.iter().map(|state| (&state.path, true)));
        self.rails.add_lanes(states.iter().cloned());
        self.is_incomplete = Some(is_incomplete);
        let descriptions: Vec<_> = states.iter().map(|it| path::describe_path(&it.path)).collect();
        let Some(lanes) = &mut self.lanes else {
            descriptions.iter().for_each(|rail| tracing::info!("a trunk has a new rail: {rail}"));
            return Ok(None);
        };
        lanes.description = descriptions.join("; ");
        let first_state = states.first().ok_or(Malformed::new("the number of routes", 0))?;
        self.create_frame_lanes(&first_state.path, frame_lane_count).map(Some)
    }

    fn create_frame_lanes(&mut self, path: &Path, count: usize) -> Result<RdmaLanes, Error> {
        let classes = self.adapters.sizing().classes.clone();
        if !(1..=classes.len()).contains(&count) {
            return Err(Malformed::new("the number of lanes", count).into());
        }
        let takes_ring = self.adapters.settings.eager_rdma_peers > 0;
        let (mut local, mut lanes) = (RdmaLanes { takes_ring, ..RdmaLanes::default() }, Vec::new());
        for (class, receive_class) in classes.iter().enumerate().skip(classes.len() - count) {
            let role = LaneRole::Frames { class, is_first: lanes.is_empty() };
            let (lane, queue_pair) = self.create_lane(path, role)?;
            let buffer_bytes = receive_class.buffer_bytes;
            local
                .frame_lanes
                .push(RdmaFrameLane { queue_pair: queue_pair.describe(), buffer_bytes });
            self.frame_lanes.push(queue_pair);
            lanes.push(lane);
        }
        self.send_command(VerbsCommand::AddFrameLanes(
            self.rails.serial,
            lanes,
            Box::new(path.clone()),
        ));
        Ok(local)
    }
}

pub(super) fn validate_frame_sizes(remote: &RdmaLanes) -> Result<Vec<usize>, Malformed> {
    let sizes: Vec<_> = remote.frame_lanes.iter().map(|lane| lane.buffer_bytes as usize).collect();
    let [smallest_size, largest_size] =
        [sizes.first(), sizes.last()].map(|size| *size.unwrap_or(&0));
    if smallest_size < MIN_FRAME_BYTES || !sizes.is_sorted() {
        return Err(Malformed::new("the size of the first class", smallest_size));
    }
    if !(MIN_LARGEST_FRAME_BYTES..=MAX_BUFFER_BYTES as usize).contains(&largest_size) {
        return Err(Malformed::new("the size of the largest class", largest_size));
    }
    Ok(sizes)
}
