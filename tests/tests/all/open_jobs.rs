//! Open jobs, whose endpoints attach and close at any time.

use std::time::Duration;

use trunkline::{Address, Ending, Endpoint, Error, RecvTag, Source};
use trunkline_tests::{Cluster, WAIT_TIMEOUT, pattern};

/// Sends small and large messages, which needs both ends to make progress.
pub fn exchange_messages(sender: &mut Endpoint, receiver: &mut Endpoint) {
    let address = Address::from_bytes(&receiver.address().to_bytes()).unwrap();
    let peer = sender.connect(&address).unwrap();
    let sender_address = sender.address();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            [8, 900_000].map(|len| sender.send(peer, 1, &pattern::generate(len, 3)).unwrap())
        });
        for len in [8, 900_000] {
            let mut buffer = vec![0; len];
            let status = receiver.recv(Source::Any, 1, &mut buffer).unwrap();
            pattern::assert_matches(&buffer, 3);
            assert_eq!(receiver.address_of(status.source).unwrap(), sender_address);
        }
    });
}

#[test]
fn address_is_reachable_from_any_node_and_job_of_the_user() {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let mut server = cluster.open_endpoint(0, "store");
    for (node, job) in [(0, "store"), (1, "store"), (1, "other"), (0, "other")] {
        let mut client = cluster.open_endpoint(node, job);
        exchange_messages(&mut client, &mut server);
        exchange_messages(&mut server, &mut client);
    }
}

#[test]
fn departure_is_reported_and_fails_only_that_peers_operations() {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let mut server = cluster.open_endpoint(0, "store");
    let wildcard_receive = server.irecv(Source::Any, 9, vec![0u8]);
    for (node, ending) in
        [(0, Ending::Left), (1, Ending::Left), (0, Ending::Died), (1, Ending::Died)]
    {
        let mut client = cluster.open_endpoint(node, "store");
        exchange_messages(&mut client, &mut server);
        let peer = server.connect(&client.address()).unwrap();
        let peer_receive = server.irecv(peer, 2, vec![0u8]);
        let close_thread = std::thread::spawn(move || {
            let _client = client;
            assert!(ending == Ending::Left, "an endpoint that is dropped in a panic dies");
        });
        assert_eq!(close_thread.join().is_ok(), ending == Ending::Left);

        let departure = server.departure(WAIT_TIMEOUT).expect("no departure was reported");
        assert_eq!((departure.peer, departure.ending), (peer, ending));
        assert!(
            matches!(server.wait(peer_receive).0, Err(Error::Gone(reported)) if *reported == departure)
        );
        server.forget(peer).unwrap();
        assert!(matches!(server.send(peer, 0, &[0u8]), Err(Error::NoSuchPeer(_))));
    }
    assert!(!server.wait_timeout(&wildcard_receive, Duration::from_millis(1200)));
    assert_eq!(server.departure(Duration::ZERO), None);
}

#[test]
fn reused_slot_receives_no_stale_message() {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    // It keeps the job alive, so that the slot is reused.
    let _persistent_endpoint = cluster.open_endpoint(0, "store");
    for node in [0, 1] {
        let mut sender = cluster.open_endpoint(node, "store");
        let old_endpoint = cluster.open_endpoint(0, "store");
        let peer = sender.connect(&old_endpoint.address()).unwrap();
        (0..100).for_each(|_| sender.send(peer, 5, &[0u8; 100]).unwrap());
        sender.flush().unwrap();
        drop(old_endpoint);
        assert_eq!(sender.departure(WAIT_TIMEOUT).expect("no departure was reported").peer, peer);

        let mut new_endpoint = cluster.open_endpoint(0, "store");
        assert!(matches!(sender.send(peer, 5, &[0u8]), Err(Error::Gone(_))));
        exchange_messages(&mut sender, &mut new_endpoint);
        assert_eq!(new_endpoint.try_probe(Source::Any, RecvTag::ANY).unwrap(), None);
    }
}

#[test]
fn idle_fast_ring_is_reassigned_without_reordering() {
    let cluster = Cluster::start(1, &["fast_ring_peers=1", "fast_ring_threshold=16"]);
    let mut receiver = cluster.open_endpoint(0, "rings");
    let mut senders = [0, 1].map(|_| cluster.open_endpoint(0, "rings"));
    let mut next_sequences = [0u64; 2];
    let mut send_burst = |senders: &mut [Endpoint; 2], index: usize, count: u64| {
        let peer = senders[index].connect(&receiver.address()).unwrap();
        let sent_sequences = next_sequences[index]..next_sequences[index] + count;
        sent_sequences
            .clone()
            .for_each(|number| senders[index].send(peer, index as u64, &[number]).unwrap());
        for number in sent_sequences {
            let mut value = [0u64];
            receiver.recv(Source::Any, index as u64, &mut value).unwrap();
            assert_eq!(value, [number]);
        }
        next_sequences[index] += count;
        receiver.progress();
        senders[1 - index].progress();
        senders[index].stats().fast_ring.messages
    };
    assert_eq!(send_burst(&mut senders, 0, 16), 0);
    assert_eq!(send_burst(&mut senders, 0, 1), 1);
    assert_eq!(send_burst(&mut senders, 1, 100), 0);
    for index in [1, 0, 1] {
        let initial_count = senders[index].stats().fast_ring.messages;
        trunkline_tests::wait_until("the ring is reassigned", || {
            send_burst(&mut senders, index, 100) > initial_count
        });
    }
}

#[test]
fn continuous_stream_does_not_starve_other_transfers() {
    let cluster = Cluster::start(1, &[]);
    let [mut busy_endpoint, mut streamer, mut other] =
        [0; 3].map(|node| cluster.open_endpoint(node, "j"));
    let [streamer_destination, other_destination] = [&mut streamer, &mut other]
        .map(|endpoint| endpoint.connect(&busy_endpoint.address()).unwrap());
    let [streamer_peer, other_peer] =
        [&streamer, &other].map(|endpoint| busy_endpoint.connect(&endpoint.address()).unwrap());
    let mut exchange_one_message = |busy_endpoint: &mut Endpoint| {
        streamer.send(streamer_destination, 0, &[0u8]).unwrap();
        busy_endpoint.recv(streamer_peer, 0, &mut [0u8]).unwrap();
    };
    (0..100).for_each(|_| exchange_one_message(&mut busy_endpoint));
    let _send_request = busy_endpoint.isend(other_peer, 0, vec![7u8; 100_000]);
    let receive_request = other.irecv(other_destination, 0, vec![0u8; 100_000]);
    let has_arrived = (0..10_000).any(|_| {
        exchange_one_message(&mut busy_endpoint);
        other.test(&receive_request)
    });
    assert!(has_arrived);
}

#[test]
fn idle_flows_keep_their_state_when_compacted_and_across_restart() {
    let mut cluster = Cluster::start(2, &["transport=tcp"]);
    let mut server = cluster.open_endpoint(0, "store");
    // They exceed the flows that an endpoint keeps expanded.
    let mut clients = Vec::from_iter((0..150).map(|_| cluster.open_endpoint(1, "store")));
    for round in 0..3 {
        for client in &mut clients {
            let peer = client.connect(&server.address()).unwrap();
            client.send(peer, round, &[round]).unwrap();
            let source = server.recv(Source::Any, round, &mut [0u64]).unwrap().source;
            server.send(source, round, &[round]).unwrap();
            server.flush().unwrap();
            assert_eq!(client.recv(peer, RecvTag::ANY, &mut [0u64]).unwrap().tag, round);
        }
        if round > 0 {
            cluster.nodes[0].restart();
        }
    }
    let first_peer = server.connect(&clients[0].address()).unwrap();
    drop(clients.remove(0));
    assert_eq!(server.departure(WAIT_TIMEOUT).map(|departure| departure.peer), Some(first_peer));
}
