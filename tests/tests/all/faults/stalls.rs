//! Links that carry keepalives but not data, and a sender that stops while it holds an inbox's lock.

use std::num::NonZeroU64;
use std::os::unix::net::UnixStream;
use std::thread::scope;

use trunkline::{Endpoint, Result, Source};
use trunkline_proto::grpc::AttachRequest;
use trunkline_proto::shm::{AreaTable, JobKind, MemoryFile, Segment};
use trunkline_proto::socket::get_handoff_socket;
use trunkline_proto::{FORMAT_VERSION, handoff};
use trunkline_tests::{Cluster, Host, Network, pattern, wait_until};

use super::links::start_cluster_on_veth;

/// Sends `len` bytes, and returns the results of the send and the receive.
fn run_transfer(sender: &mut Endpoint, receiver: &mut Endpoint, len: usize) -> [Result<()>; 2] {
    let to = sender.connect(&receiver.address()).unwrap();
    let from = receiver.connect(&sender.address()).unwrap();
    let send =
        sender.isend(to, trunkline::SendTag::new(1).synchronous(), pattern::generate(len, 1));
    let receive = receiver.irecv(from, 1, vec![0u8; len]);
    wait_until("the transfer has ended", || sender.test(&send) & receiver.test(&receive));
    let (received, buffer) = receiver.wait(receive);
    [sender.wait(send).0.map(drop), received.map(|_| pattern::assert_matches(&buffer, 1))]
}

#[track_caller]
fn expect_transfer(sender: &mut Endpoint, receiver: &mut Endpoint, len: usize) {
    let results = run_transfer(sender, receiver, len);
    assert!(results.iter().all(Result::is_ok), "{results:?}");
}

fn drop_incoming_packets(host: &Host, condition: &str) {
    host.run_shell(&format!(
        "nft 'add table ip loss; add chain ip loss input {{ type filter hook input priority 0; }}; \
         add rule ip loss input {condition} drop'"
    ));
}

#[test]
fn stalled_bulk_lane_is_replaced() {
    let (network, cluster) = start_cluster_on_veth("link_timeout=8s");
    let [mut sender, mut receiver] = [0, 1].map(|node| cluster.open_endpoint(node, "job"));
    expect_transfer(&mut sender, &mut receiver, 1 << 20);
    // The bulk lane is the connection that has received the most.
    let connections = network.hosts[1].run_shell("ss -HtniO state established");
    let get_received_bytes = |line: &&str| {
        line.split(' ').find_map(|word| word.strip_prefix("bytes_received:")?.parse::<u64>().ok())
    };
    let bulk_lane = connections.lines().max_by_key(get_received_bytes).unwrap();
    let ports: Vec<_> =
        bulk_lane.split_whitespace().filter_map(|element| element.split_once(':')).collect();
    let condition = format!("tcp dport {} tcp sport {}", ports[0].1, ports[1].1);
    drop_incoming_packets(&network.hosts[1], &condition);
    expect_transfer(&mut sender, &mut receiver, 1 << 20);
    assert!(cluster.nodes[0].read_log().contains("no bulk data has reached the peer"));
}

fn start_cluster_with_mtu_black_hole() -> (Network, Cluster) {
    let (network, cluster) = start_cluster_on_veth("link_timeout=4s");
    network.hosts[0].run_shell("ip link set eth0 mtu 9000 gso_max_segs 1");
    network.hosts[1].run_shell("ip link set eth0 mtu 9000");
    drop_incoming_packets(&network.hosts[1], "meta length > 4000");
    (network, cluster)
}

fn check_failure_on_mtu_black_hole(len: usize) {
    let (_network, cluster) = start_cluster_with_mtu_black_hole();
    let [mut sender, mut receiver] = [0, 1].map(|node| cluster.open_endpoint(node, "job"));
    expect_transfer(&mut sender, &mut receiver, 8);
    let [send_error, received] =
        run_transfer(&mut sender, &mut receiver, len).map(|element| element.unwrap_err());
    assert!(send_error.to_string().contains("check the MTU"), "{send_error}");
    assert!(received.to_string().contains("cannot be reached"), "{received}");

    let [mut sender, mut receiver] = [0, 1].map(|node| cluster.open_endpoint(node, "later"));
    expect_transfer(&mut sender, &mut receiver, 8);
}

#[test]
fn undeliverable_message_fails_after_link_timeout() {
    check_failure_on_mtu_black_hole(8000);
}

#[test]
fn undeliverable_bulk_data_fails_after_link_timeout() {
    check_failure_on_mtu_black_hole(1 << 20);
}

#[test]
fn undeliverable_requests_fail_after_link_timeout() {
    const RANGE_COUNT: usize = 1000;
    let (_network, cluster) = start_cluster_with_mtu_black_hole();
    let [mut reader, mut owner] = [0, 1].map(|node| cluster.open_endpoint(node, "job"));
    let region = owner.alloc::<u8>(RANGE_COUNT).unwrap();
    let window = owner.expose(region).unwrap();
    let handle = window.handle();
    let get_thread = std::thread::spawn(move || {
        let mut buffer = reader.alloc::<u8>(RANGE_COUNT).unwrap();
        // The requests for all ranges go into the first frame of each link.
        reader.scope(|scope| scope.get(&handle, buffer.chunks_mut(1).enumerate(), None).map(drop))
    });
    wait_until("the get has ended", || get_thread.is_finished());
    let error = get_thread.join().unwrap().unwrap_err();
    assert!(error.to_string().contains("check the MTU"), "{error}");
}

#[test]
fn sender_stopped_in_inbox_lock_blocks_no_other_sender() {
    const PHASE_MESSAGES: u64 = 2000;
    for fast_rings in ["fast_ring_peers=0", "fast_ring_peers=4"] {
        let cluster = Cluster::start(1, &[fast_rings]);
        let (node, job) = (&cluster.nodes[0], "job".to_owned());
        let mut receiver = cluster.open_endpoint(0, &job);
        let mut senders = [(); 3].map(|()| cluster.open_endpoint(0, &job));
        // The stopped sender is simulated by this thread, through an attachment of its own.
        let request =
            AttachRequest { format_version: FORMAT_VERSION.into(), job, ..Default::default() };
        let reply = node.call_grpc(async |mut node| node.attach(request).await).unwrap();
        let session = UnixStream::connect(get_handoff_socket(&node.socket)).unwrap();
        let memory = AreaTable::create_file(0).unwrap().into();
        handoff::send_request(&session, handoff::Request::Attach(reply.token), &[memory], None)
            .unwrap();
        let file = handoff::receive(&session).unwrap().1.remove(0);
        let segment =
            Segment::open(MemoryFile::from_descriptor(file).unwrap(), JobKind::Open).unwrap();
        let number = trunkline::Address::from_bytes(&reply.address).unwrap().id().number;
        let lock_owner = u64::from(reply.slot) << 32 | u64::from(number.0);
        let (address, slot) = (receiver.address(), receiver.address().id().number.open_slot());

        let mut send_phase = |phase: u64| {
            scope(|scope| {
                let numbers = phase * PHASE_MESSAGES..(phase + 1) * PHASE_MESSAGES;
                for (tag, sender) in (0..).zip(&mut senders) {
                    let (peer, numbers) = (sender.connect(&address).unwrap(), numbers.clone());
                    scope.spawn(move || {
                        for number in numbers {
                            let send = sender.isend(peer, tag, vec![number; 20]);
                            assert!(sender.wait_timeout(&send, trunkline_tests::WAIT_TIMEOUT));
                            sender.wait(send).0.unwrap();
                        }
                    });
                }
                for (number, tag) in numbers.flat_map(|number| (0..3).map(move |tag| (number, tag)))
                {
                    let receive = receiver.irecv(Source::Any, tag, vec![0u64; 20]);
                    assert!(receiver.wait_timeout(&receive, trunkline_tests::WAIT_TIMEOUT));
                    assert_eq!(receiver.wait(receive).1, [number; 20]);
                }
            });
        };
        for phase in [0, 2] {
            let run_while_locked = |_: &mut _| {
                send_phase(phase);
                true
            };
            let (producer_lock, inbox) =
                (&segment.member(slot).producer_lock, &segment.map_inbox(slot).unwrap());
            producer_lock
                .with_writer(
                    inbox,
                    NonZeroU64::MIN.saturating_add(lock_owner),
                    |_| false,
                    run_while_locked,
                )
                .unwrap();
            send_phase(phase + 1);
        }
    }
}
