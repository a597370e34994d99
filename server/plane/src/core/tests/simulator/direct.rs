//! The model of direct connections: of their sockets, and of the service's broker.
//!
//! Each endpoint gets one end of a Unix socket pair. A relay moves a random number of bytes between
//! the two pairs in each step, so a connection can stall or be reset at any byte.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rustix::net::sockopt::set_socket_send_buffer_size;
use trunkline::Address;
use trunkline_proto::handoff::DirectOffer;
use trunkline_proto::ids::EndpointId;
use trunkline_proto::shm::{Member, Shared};

use super::network::SimulatedNetwork;
use super::node::SimulatedNode;
use super::session::SessionHandle;
use super::trace::trace;
use crate::core::EngineCommand;

/// Stands for the kernel's timeout of a stalled socket.
const STALL_TIMEOUT: Duration = Duration::from_millis(150);

/// What the broker knows of an endpoint.
#[derive(Clone)]
pub(super) struct DirectEndpoint {
    pub(super) address: Address,
    pub(super) session: SessionHandle,
    pub(super) member: Shared<Member>,
}

struct SocketEnd {
    endpoint: DirectEndpoint,
    /// The service's descriptor of the endpoint's socket.
    socket: UnixStream,
    relay: UnixStream,
    /// What the endpoint has written, and the other end's socket has had no space for.
    in_transit: Vec<u8>,
    has_failed: bool,
    /// Whether its service has yet to notice the failure, and to send `ReplayDirect`.
    is_monitored: bool,
}

struct SimulatedSocket {
    ends: [SocketEnd; 2],
    is_stalled: bool,
    /// When it fails, if it stays stalled or partitioned.
    stall_deadline: Option<Instant>,
}

pub(super) struct DirectModel {
    random: SmallRng,
    sockets: Vec<SimulatedSocket>,
    /// Of an offer that no endpoint has requested, in each step.
    offer_probability: f64,
    /// Of a revocation, in each step in which a connection moves bytes.
    reset_probability: f64,
    max_relay_bytes: usize,
    socket_count: u64,
    /// The resets that have discarded bytes.
    lossy_reset_count: u64,
}

impl DirectEndpoint {
    fn id(&self) -> EndpointId {
        self.address.id()
    }

    fn get_node_index(&self) -> usize {
        self.id().node.0 as usize
    }

    fn is_attached(&self) -> bool {
        let session = self.session.lock();
        session.is_attached && session.ending.is_none() && !session.has_process_exited
    }
}

impl SocketEnd {
    /// Creates a socket, and offers it to `endpoint`.
    fn offer_socket(endpoint: DirectEndpoint, peer: Address, id: u64, buffer_bytes: usize) -> Self {
        let (socket, relay) = UnixStream::pair().unwrap();
        set_socket_send_buffer_size(&socket, buffer_bytes).unwrap();
        set_socket_send_buffer_size(&relay, buffer_bytes).unwrap();
        socket.set_nonblocking(true).unwrap();
        relay.set_nonblocking(true).unwrap();
        // Every second connection has a scaled window.
        let round_trip_time = Duration::from_millis(id % 2);
        let offer =
            DirectOffer { peer, id, round_trip_time, socket: socket.try_clone().unwrap().into() };
        endpoint.session.lock().direct_offers.push_back(offer);
        endpoint.member.direct_offer_count.fetch_add(1, std::sync::atomic::Ordering::Release);
        endpoint.member.wake_flag.wake();
        Self {
            endpoint,
            socket,
            relay,
            in_transit: Vec::new(),
            has_failed: false,
            is_monitored: true,
        }
    }

    fn fail_socket(&mut self) {
        if !std::mem::replace(&mut self.has_failed, true) {
            trace!("{}: its direct connection has failed", self.endpoint.address);
            self.socket.shutdown(Shutdown::Both).unwrap();
            self.endpoint.member.wake_flag.wake();
        }
    }

    /// Moves at most `max_bytes` to `target`. Returns whether anything happened.
    fn relay_bytes(&mut self, target: &mut Self, max_bytes: usize) -> bool {
        let mut has_progress = false;
        if self.in_transit.is_empty() {
            self.in_transit.resize(max_bytes, 0);
            let result = self.relay.read(&mut self.in_transit);
            self.in_transit.truncate(*result.as_ref().unwrap_or(&0));
            match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Ok(0) | Err(_) => self.fail_socket(),
                // The endpoint may wait for space.
                Ok(_) => self.endpoint.member.wake_flag.wake(),
            }
            has_progress = true;
        }
        match target.relay.write(&self.in_transit) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return has_progress,
            Ok(len) => drop(self.in_transit.drain(..len)),
            Err(_) => target.fail_socket(),
        }
        target.endpoint.member.wake_flag.wake();
        true
    }
}

impl DirectModel {
    pub(super) fn new(mut random: SmallRng) -> Self {
        Self {
            offer_probability: *[0.0, 0.05, 0.5, 1.0].choose(&mut random).unwrap(),
            reset_probability: *[0.0, 0.01, 0.1].choose(&mut random).unwrap(),
            max_relay_bytes: 1 << random.random_range(9..16),
            random,
            sockets: Vec::new(),
            socket_count: 0,
            lossy_reset_count: 0,
        }
    }

    pub(super) fn lossy_reset_count(&self) -> u64 {
        self.lossy_reset_count
    }

    /// Connects the pairs among a job's `endpoints` that have requested it. While the job
    /// `is_active` it also connects others, as the scripts are too short to make many pairs busy.
    pub(super) fn connect_pairs(
        &mut self,
        endpoints: &[DirectEndpoint],
        is_active: bool,
        nodes: &[SimulatedNode],
        network: &SimulatedNetwork,
    ) {
        let mut pairs = Vec::new();
        for endpoint in endpoints {
            let requests = std::mem::take(&mut endpoint.session.lock().direct_requests);
            let peers = endpoints.iter().filter(|peer| requests.contains(&peer.id()));
            pairs.extend(peers.map(|peer| [endpoint, peer]));
        }
        if is_active && self.random.random_bool(self.offer_probability) {
            pairs.push([(); 2].map(|()| endpoints.choose(&mut self.random).unwrap()));
        }
        for pair in pairs {
            let [node, peer_node] = pair.map(DirectEndpoint::get_node_index);
            let has_end = |socket: &SimulatedSocket, endpoint: &DirectEndpoint| {
                socket.ends.iter().any(|end| end.endpoint.id() == endpoint.id())
            };
            if node != peer_node
                && !network.is_partitioned(node, peer_node)
                && pair
                    .iter()
                    .all(|end| nodes[end.get_node_index()].is_running() && end.is_attached())
                && !self.sockets.iter().any(|socket| pair.iter().all(|end| has_end(socket, end)))
            {
                self.connect_pair(pair);
            }
        }
    }

    fn connect_pair(&mut self, [first, second]: [&DirectEndpoint; 2]) {
        trace!("a direct connection for {} and {}", first.address, second.address);
        self.socket_count += 1;
        let buffer_bytes = *[1, 8 << 10, 128 << 10].choose(&mut self.random).unwrap();
        let ends = [(first, second), (second, first)].map(|(endpoint, peer)| {
            SocketEnd::offer_socket(endpoint.clone(), peer.address, self.socket_count, buffer_bytes)
        });
        self.sockets.push(SimulatedSocket { ends, is_stalled: false, stall_deadline: None });
    }

    /// Stalls every direct connection of `node` until it times out.
    pub(super) fn stall_sockets(&mut self, node: usize) {
        for socket in &mut self.sockets {
            socket.is_stalled |=
                socket.ends.iter().any(|end| end.endpoint.get_node_index() == node);
        }
    }

    /// The next service knows nothing of the connections, which work until an endpoint closes them.
    pub(super) fn handle_service_exit(&mut self, node: usize) {
        let ends = self.sockets.iter_mut().flat_map(|socket| &mut socket.ends);
        for end in ends.filter(|end| end.endpoint.get_node_index() == node) {
            end.is_monitored = false;
            if !std::mem::take(&mut end.endpoint.session.lock().direct_offers).is_empty() {
                end.fail_socket();
            }
        }
    }

    /// Returns whether anything happened.
    pub(super) fn run_step(
        &mut self,
        nodes: &mut [SimulatedNode],
        network: &SimulatedNetwork,
        now: Instant,
    ) -> bool {
        let mut has_run = false;
        for socket in &mut self.sockets {
            let [first, second] = &mut socket.ends;
            let [node, peer_node] = [&first, &second].map(|end| end.endpoint.get_node_index());
            let is_stalled = socket.is_stalled || network.is_partitioned(node, peer_node);
            let deadline = socket.stall_deadline.unwrap_or(now + STALL_TIMEOUT);
            socket.stall_deadline =
                (is_stalled && !(first.has_failed && second.has_failed)).then_some(deadline);
            let mut is_failing = !(first.has_failed && second.has_failed) && now >= deadline;
            if !is_stalled && first.has_failed != second.has_failed {
                is_failing = true;
            } else if !is_stalled && !first.has_failed {
                let max_bytes = self.random.random_range(1..=self.max_relay_bytes);
                let has_moved =
                    first.relay_bytes(second, max_bytes) | second.relay_bytes(first, max_bytes);
                is_failing = has_moved && self.random.random_bool(self.reset_probability);
                self.lossy_reset_count +=
                    u64::from(is_failing && rustix::io::ioctl_fionread(&first.relay) != Ok(0));
                has_run |= has_moved;
            }
            // The two ends learn of a failure at different times.
            if is_failing {
                socket.ends[self.random.random_range(0..2)].fail_socket();
                has_run = true;
            }
            has_run |= socket.run_services(nodes, &mut self.random);
        }
        let is_in_use = |end: &SocketEnd| !end.has_failed || end.is_monitored;
        self.sockets.retain(|socket| socket.ends.iter().any(is_in_use));
        has_run
    }

    pub(super) fn get_next_deadline(&self) -> Option<Instant> {
        self.sockets.iter().filter_map(|socket| socket.stall_deadline).min()
    }
}

impl SimulatedSocket {
    /// Lets each end's service reset it if its endpoint has ended, and notice its failure, after a
    /// random delay. Returns whether a service had work.
    fn run_services(&mut self, nodes: &mut [SimulatedNode], random: &mut SmallRng) -> bool {
        let (ids, mut has_run) = (self.ends.each_ref().map(|end| end.endpoint.id()), false);
        for (end, peer) in self.ends.iter_mut().zip(ids.into_iter().rev()) {
            let node = &mut nodes[end.endpoint.get_node_index()];
            if !end.is_monitored
                || !node.is_running()
                || !end.has_failed && end.endpoint.is_attached()
            {
                continue;
            }
            end.fail_socket();
            if random.random_bool(0.3) {
                let EndpointId { job, number, .. } = end.endpoint.id();
                node.send_trunk_command(
                    peer.node.0 as usize,
                    EngineCommand::ReplayDirect { job, number, peer },
                );
                end.is_monitored = false;
            }
            has_run = true;
        }
        has_run
    }
}
