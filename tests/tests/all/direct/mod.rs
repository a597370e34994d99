//! Direct connections between busy endpoints: their traffic, limits, revocation and failures.

mod batches;
mod delivery;
mod failures;
mod limits;

use serde_json::Value;
use trunkline::{Endpoint, Peer, Request};
use trunkline_tests::{Cluster, Node, WAIT_TIMEOUT, pattern, run_command, wait_until};

const TCP: &str = "transport=tcp";
const PING_TAG: u64 = u64::MAX >> 1;

/// Two endpoints of this process, on nodes 0 and 1.
struct EndpointPair {
    sender: Endpoint,
    receiver: Endpoint,
    /// The receiver, as the sender's peer.
    to: Peer,
    from: Peer,
}

/// Exchanges one small message each way. Returns whether both went by a direct connection.
fn exchange_pings(first: &mut Endpoint, second: &mut Endpoint) -> bool {
    let count_direct = |endpoint: &Endpoint| endpoint.stats().direct.messages;
    let expected_count = count_direct(first) + count_direct(second) + 2;
    let send_ping = |sender: &mut Endpoint, receiver: &mut Endpoint| {
        let to = sender.connect(&receiver.address()).unwrap();
        let from = receiver.connect(&sender.address()).unwrap();
        let (send, receive) =
            (sender.isend(to, PING_TAG, vec![1u8]), receiver.irecv(from, PING_TAG, vec![0u8]));
        wait_until("the ping has arrived", || sender.test(&send) & receiver.test(&receive));
        assert!(sender.wait(send).0.is_ok() && receiver.wait(receive).0.is_ok());
    };
    send_ping(first, second);
    send_ping(second, first);
    count_direct(first) + count_direct(second) == expected_count
}

impl EndpointPair {
    fn open(cluster: &Cluster, job: &str) -> Self {
        let [mut sender, mut receiver] = [0, 1].map(|node| cluster.open_endpoint(node, job));
        let to = sender.connect(&receiver.address()).unwrap();
        let from = receiver.connect(&sender.address()).unwrap();
        Self { sender, receiver, to, from }
    }

    fn open_direct(cluster: &Cluster, job: &str) -> Self {
        let mut pair = Self::open(cluster, job);
        pair.wait_for_direct();
        pair
    }

    fn exchange_pings(&mut self) -> bool {
        exchange_pings(&mut self.sender, &mut self.receiver)
    }

    #[track_caller]
    fn wait_for_direct(&mut self) {
        wait_until("the pair has a direct connection", || (0..8).all(|_| self.exchange_pings()));
    }

    /// Starts a message with the pattern for `seed`, which is also its tag.
    fn start_transfer(&mut self, len: usize, seed: u64) -> [Request<Vec<u8>>; 2] {
        let receive = self.receiver.irecv(self.from, seed, vec![0u8; len]);
        [self.sender.isend(self.to, seed, pattern::generate(len, seed)), receive]
    }

    #[track_caller]
    fn finish_transfer(&mut self, [send, receive]: [Request<Vec<u8>>; 2], seed: u64) {
        wait_until("the transfer has ended", || {
            (0..1000).any(|_| self.sender.test(&send) & self.receiver.test(&receive))
        });
        self.sender.wait(send).0.unwrap();
        let (result, buffer) = self.receiver.wait(receive);
        assert_eq!(result.unwrap().len, buffer.len());
        pattern::assert_matches(&buffer, seed);
    }

    #[track_caller]
    fn run_transfer(&mut self, len: usize, seed: u64) {
        let requests = self.start_transfer(len, seed);
        self.finish_transfer(requests, seed);
    }
}

/// Receives the next message of `from`, which must be `number`, without any call by its sender.
#[track_caller]
fn expect_number(receiver: &mut Endpoint, from: Peer, number: u64) {
    let receive = receiver.irecv(from, trunkline::RecvTag::ANY, vec![0u64]);
    assert!(receiver.wait_timeout(&receive, WAIT_TIMEOUT), "message {number} has not arrived");
    let (result, buffer) = receiver.wait(receive);
    assert_eq!((result.unwrap().len, buffer[0]), (8, number));
}

fn get_connection_count(node: &Node) -> u64 {
    node.get_status()["direct_connections"].as_u64().unwrap()
}

fn get_closed_count(node: &Node, reason: &str) -> u64 {
    node.get_status()["direct_closed"][reason].as_u64().unwrap_or(0)
}

#[test]
fn messages_of_every_size_bypass_the_trunk() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    let (initial, lengths) = (pair.sender.stats(), [0, 8, 5000, 16_384, 30_000, 200_000, 9 << 20]);
    for (seed, len) in (0..).zip(lengths) {
        pair.run_transfer(len, seed);
    }
    let stats = pair.sender.stats();
    assert_eq!((stats.trunk, stats.staged), (initial.trunk, initial.staged));
    assert_eq!(stats.direct.bytes - initial.direct.bytes, lengths.iter().sum::<usize>() as u64);
}

#[test]
fn unexpected_and_truncated_payloads_keep_the_stream_in_order() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    for (seed, (len, is_expected)) in
        (0..).zip([(200_000, true), (200_000, false), (3 << 20, true)])
    {
        let send = pair.sender.isend(pair.to, seed, pattern::generate(len, seed));
        if !is_expected {
            pair.receiver.probe(pair.from, seed).unwrap();
        }
        let receive = pair.receiver.irecv(pair.from, seed, vec![0u8; 100_001]);
        wait_until("the transfer has ended", || {
            pair.sender.test(&send) & pair.receiver.test(&receive)
        });
        let (result, buffer) = pair.receiver.wait(receive);
        assert!(matches!(result, Err(trunkline::Error::Truncated { .. })), "{result:?}");
        pattern::assert_matches(&buffer, seed);
        pair.sender.wait(send).0.unwrap();
    }
    pair.run_transfer(100_000, 9);
    assert_eq!(pair.sender.stats().staged.messages, 0);
}

#[test]
fn heap_windows_are_accessed_without_staging() {
    const WINDOW_BYTES: usize = 3 << 20;
    let cluster = Cluster::start(2, &[TCP]);
    let EndpointPair { mut sender, mut receiver, .. } = EndpointPair::open_direct(&cluster, "job");
    let window = receiver.expose_mut(vec![0u8; WINDOW_BYTES]).unwrap();
    let handle = window.handle();
    let access_thread = std::thread::spawn(move || {
        let mut bytes = pattern::generate(WINDOW_BYTES, 1);
        sender.put(&handle, 0, &bytes).unwrap();
        bytes.fill(0);
        sender.get(&handle, 0, &mut bytes).unwrap();
        pattern::assert_matches(&bytes, 1);
        sender
    });
    wait_until("the accesses have ended", || {
        while receiver.progress() {}
        access_thread.is_finished()
    });
    let sender = access_thread.join().unwrap();
    assert_eq!(sender.stats().staged.messages + receiver.stats().staged.messages, 0);
}

#[test]
fn connections_and_traffic_appear_in_status_metrics_and_plan() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    pair.run_transfer(1 << 20, 1);
    let get_job_bytes = |node: &Node, name| node.get_metric(name, &[("job_name", "job")]) as u64;
    wait_until("the kernel's counts have been read", || {
        get_job_bytes(&cluster.nodes[0], "trunkline_job_direct_sent_bytes_total") >= 1 << 20
            && get_job_bytes(&cluster.nodes[1], "trunkline_job_direct_received_bytes_total")
                >= 1 << 20
    });
    let (node, status) = (&cluster.nodes[0], cluster.nodes[0].get_status());
    assert_eq!(node.get_metric("trunkline_direct_connections", &[]), 1.0);
    assert!(node.get_metric("trunkline_job_bytes_total", &[("protocol", "direct")]) >= 1e6);
    assert!(
        status["jobs"][0]["direct_connections"] == 1
            && status["trunks"][0]["direct_connections"] == 1
    );
    let run_cli =
        |arguments: &[&str]| run_command(&mut node.build_cli_command(arguments)).expect_success();
    assert!(run_cli(&["status"]).contains("Direct connections: 1 open"));
    let plan =
        run_cli(&["plan", "--config=/dev/null", "--nodes=9", "--ranks-per-node=4", "--json"]);
    assert_eq!(serde_json::from_str::<Value>(&plan).unwrap()["direct_connections"], 4 * 16);

    drop(pair);
    wait_until("the connection is closed", || get_closed_count(node, "ended") == 1);
}
