//! One node's side of a link test, which measures latency and bandwidth. Every wait has a timeout.
//!
//! The initiator sends small messages, then large ones, then an empty one. The responder
//! acknowledges each with one byte, which is 1 if the payload was correct.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::net::sockopt;
use trunkline::{Address, Buffer, Endpoint, Peer, Readable, Request};
use trunkline_proto::grpc::{MeasureLinkReply, PeerContact, TrunkStatus};
use trunkline_server::{KEY_MISMATCH_REASON, LinkTestEndpoint};

use crate::protocol::check::{LARGE_MESSAGE_FAILURE, LinkMeasurement, LinkTest};
use crate::service_client::BlockingClient;
use crate::statistics::compute_median;

const LARGE_MESSAGE_BYTES: usize = 4 << 20;
/// How long each message size is measured.
const MEASUREMENT_DURATION: Duration = Duration::from_millis(150);
/// How often a pending request polls the trunk's status for an error.
const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(250);
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
/// Each pair of nodes is tested once in a check, so one tag is enough.
const TAG: u64 = 0;

struct TestSession<'a> {
    service: &'a BlockingClient,
    endpoint: &'a mut Endpoint,
    peer_address: Address,
    peer: Peer,
    timeout: Duration,
}

pub fn run_link_test(
    test: &LinkTest,
    service: &BlockingClient,
    endpoint: &mut Endpoint,
) -> anyhow::Result<LinkMeasurement> {
    let peer_address = Address::from_bytes(&test.peer_address)?;
    let (peer, buffer) = (endpoint.connect(&peer_address)?, endpoint.alloc(LARGE_MESSAGE_BYTES)?);
    let mut session = TestSession { service, endpoint, peer_address, peer, timeout: test.timeout };
    if test.is_initiator { session.run_initiator(buffer) } else { session.run_responder(buffer) }
}

/// Fails unless this node can connect to the other's peer port. A trunk needs only one direction, so
/// a link test passes without that, but a job's bootstrap does not.
pub fn probe_peer_port(test: &LinkTest, service: &BlockingClient) -> anyhow::Result<()> {
    let address = Address::from_bytes(&test.peer_address)?;
    service.probe_peer_port(PeerContact::new(address.id().node, address.contact()))
}

/// The endpoint with which a service tests a link by itself, when no agent runs on its node.
struct ServiceEndpoint {
    service: BlockingClient,
    endpoint: Endpoint,
}

pub fn open_service_endpoint(socket: &Path) -> Result<Box<dyn LinkTestEndpoint>, String> {
    let endpoint =
        Endpoint::open_at(socket, "trunkline-check").map_err(|error| error.to_string())?;
    let service = BlockingClient::new(socket.into(), STATUS_TIMEOUT);
    Ok(Box::new(ServiceEndpoint { service, endpoint }))
}

impl LinkTestEndpoint for ServiceEndpoint {
    fn address(&self) -> Address {
        self.endpoint.address()
    }

    fn get_route_mtu(&self, peer: Address) -> Option<u32> {
        get_route_mtu(&peer.to_bytes())
    }

    fn run_test(
        &mut self,
        peer: Address,
        is_initiator: bool,
        timeout: Duration,
    ) -> MeasureLinkReply {
        let test = LinkTest { peer_address: peer.to_bytes().into(), is_initiator, timeout };
        match run_link_test(&test, &self.service, &mut self.endpoint) {
            Ok(LinkMeasurement { transport, reason, latency_seconds, bytes_per_second }) => {
                MeasureLinkReply {
                    transport,
                    no_rdma_reason: reason,
                    latency_seconds,
                    bytes_per_second,
                    ..MeasureLinkReply::default()
                }
            }
            Err(error) => MeasureLinkReply { error: format!("{error:#}"), ..Default::default() },
        }
    }
}

/// The MTU of this node's route to the other. Connecting a UDP socket sends nothing.
pub fn get_route_mtu(peer_address: &[u8]) -> Option<u32> {
    let peer_address = Address::from_bytes(peer_address).ok()?.contact().sockets().next()?;
    let local_address: IpAddr = if peer_address.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((local_address, 0)).ok()?;
    socket.connect(peer_address).ok()?;
    if peer_address.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) }.ok()
}

/// The pattern's period is prime, so a chunk written at the wrong offset is detected.
fn build_pattern() -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(LARGE_MESSAGE_BYTES.div_ceil(251));
    bytes.truncate(LARGE_MESSAGE_BYTES);
    bytes
}

impl TestSession<'_> {
    fn run_initiator(&mut self, mut large_buffer: Buffer<u8>) -> anyhow::Result<LinkMeasurement> {
        large_buffer.copy_from_slice(&build_pattern());
        let latency_seconds = self.measure_round_trip(vec![0u8; 8])? / 2.0;
        let large_seconds = self.measure_round_trip(large_buffer).context(LARGE_MESSAGE_FAILURE)?;
        self.send_and_await_ack(Vec::<u8>::new())?;
        let TrunkStatus { transport, reason, .. } = self.fetch_trunk_status()?;
        let bytes_per_second = LARGE_MESSAGE_BYTES as f64 / large_seconds;
        Ok(LinkMeasurement { transport, reason, latency_seconds, bytes_per_second })
    }

    fn run_responder(&mut self, mut buffer: Buffer<u8>) -> anyhow::Result<LinkMeasurement> {
        // Only the first large message is compared, as it alone is not timed.
        let mut expected = Some(build_pattern());
        loop {
            let request = self.endpoint.irecv(self.peer, TAG, buffer);
            let len;
            (len, buffer) = self.wait_for_request(request)?;
            let expected = expected.take_if(|_| len == LARGE_MESSAGE_BYTES);
            let is_intact = expected.is_none_or(|expected| expected[..] == buffer[..]);
            self.endpoint.send(self.peer, TAG, &[u8::from(is_intact)])?;
            if len == 0 {
                return Ok(LinkMeasurement::default());
            }
        }
    }

    /// The median round trip of `message` in seconds, after a warm-up that connects the trunk and
    /// registers the memory.
    fn measure_round_trip<B: Readable>(&mut self, message: B) -> anyhow::Result<f64> {
        let mut message = self.send_and_await_ack(message)?;
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < MEASUREMENT_DURATION {
            let sent = Instant::now();
            message = self.send_and_await_ack(message)?;
            times.push(sent.elapsed().as_secs_f64());
        }
        Ok(compute_median(times))
    }

    fn send_and_await_ack<B: Readable>(&mut self, message: B) -> anyhow::Result<B> {
        let ack = self.endpoint.irecv(self.peer, TAG, vec![0u8]);
        let sent = self.endpoint.isend(self.peer, TAG, message);
        let (_, message) = self.wait_for_request(sent)?;
        ensure!(self.wait_for_request(ack)?.1 == [1], "the peer received a corrupted payload");
        Ok(message)
    }

    /// Returns the message's length and the request's buffer.
    fn wait_for_request<B: Readable>(&mut self, request: Request<B>) -> anyhow::Result<(usize, B)> {
        let start = Instant::now();
        while !self.endpoint.wait_timeout(&request, STATUS_POLL_INTERVAL) {
            let TrunkStatus { state, reason, .. } = self.fetch_trunk_status()?;
            let is_timed_out = start.elapsed() > self.timeout;
            if state != "up"
                && !reason.is_empty()
                && (is_timed_out || reason.contains(KEY_MISMATCH_REASON))
            {
                bail!("there is no link: {reason}");
            }
            ensure!(
                !is_timed_out,
                "the transfer timed out after {}",
                humantime::format_duration(self.timeout)
            );
        }
        let (status, buffer) = self.endpoint.wait(request);
        Ok((status?.len, buffer))
    }

    fn fetch_trunk_status(&self) -> anyhow::Result<TrunkStatus> {
        let (node, trunks) =
            (self.peer_address.id().node.to_string(), self.service.fetch_status()?.trunks);
        Ok(trunks.into_iter().find(|trunk| trunk.node == node).unwrap_or_default())
    }
}
