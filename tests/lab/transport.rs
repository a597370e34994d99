//! Tests of the verbs transport without an engine. Each test decides when an endpoint polls and
//! sleeps.

use trunkline_proto::ids::{AreaId, JobInstance};
use trunkline_server::transport::verbs::Settings;
use trunkline_server::transport::{
    ChunkId, ConnectionId, Lane, PinError, ReceiveBuffers, Route, Transport,
};
use trunkline_tests::{pattern, wait_until};

use crate::kernel::{read_pinned_bytes, read_port_counter};
use crate::test_list::{SingleGuestTests, list_tests};
use crate::verbs_pair::{
    VerbsEndpoint, connect, exchange_routes, poll_endpoints_until, run_handshake, spin_until_some,
    wait_until_some,
};

pub const TESTS: SingleGuestTests = list_tests![
    queue_classes_are_negotiated_and_frames_before_add_connection_are_buffered,
    srq_exhaustion_loses_no_frames,
    srq_grows_when_half_of_it_is_in_use,
    eager_rdma_starts_at_threshold_and_is_revoked_before_sleep,
    idle_eager_ring_is_reassigned_unless_eager_rdma_is_disabled,
    registration_cache_respects_its_limit_and_unpins_on_deregister,
    failed_and_abandoned_connections_release_queue_pairs_and_buffers,
    dead_path_probes_do_not_block_other_connections,
];

const CONNECTION_ID: ConnectionId = ConnectionId(0);
const BUDGET_BYTES: u64 = 64 << 20;

fn drain_frames(endpoint: &mut VerbsEndpoint) -> Vec<Vec<u8>> {
    endpoint.events.frames.drain(..).map(|(.., frame)| frame).collect()
}

fn queue_classes_are_negotiated_and_frames_before_add_connection_are_buffered() {
    let queues = ["P,128,256,192,128:P,12288,4", "S,256,64:S,4096,64:S,65536,16"];
    let mut endpoints = queues.map(VerbsEndpoint::with_queues);
    let [first, second] = run_handshake(&endpoints);
    assert_eq!([&first.frame_bytes[..], &second.frame_bytes], [[4096, 65536], [128, 12288]]);
    let sizes = [first.frame_bytes.clone(), second.frame_bytes.clone()];
    endpoints[1].add_connection(CONNECTION_ID, second);
    wait_until_some(&mut endpoints, |endpoints| endpoints[1].try_send(CONNECTION_ID, 0, b"early"));
    poll_endpoints_until(&mut endpoints, |endpoints| {
        endpoints[0].adapters.status().classes[0].frames == 1
    });
    endpoints[0].add_connection(CONNECTION_ID, first);
    poll_endpoints_until(&mut endpoints, |endpoints| !endpoints[0].events.frames.is_empty());
    assert_eq!(drain_frames(&mut endpoints[0]), [b"early"]);
    assert_eq!(
        endpoints[0].verbs.get_receive_buffers(CONNECTION_ID, Lane(1)),
        ReceiveBuffers::Own(4)
    );

    for (from, lane) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let frames: Vec<_> = (0..10)
            .map(|reduction| pattern::generate(sizes[from][lane] - reduction, reduction as u64))
            .collect();
        for frame in &frames {
            wait_until_some(&mut endpoints, |endpoints| {
                endpoints[from].try_send(CONNECTION_ID, lane, frame)
            });
        }
        poll_endpoints_until(&mut endpoints, |endpoints| {
            endpoints[1 - from].events.frames.len() == frames.len()
        });
        assert!(drain_frames(&mut endpoints[1 - from]) == frames);
    }
}

fn srq_exhaustion_loses_no_frames() {
    let settings = Settings { eager_rdma_peers: 0, ..Settings::default() };
    let mut endpoints =
        [VerbsEndpoint::new(&settings, BUDGET_BYTES), VerbsEndpoint::with_queues("S,4096,16")];
    let rnr_count = endpoints[1].adapters.status().receiver_not_ready;
    (0..32).for_each(|connection| connect(&mut endpoints, ConnectionId(connection)));
    for (round, connection) in
        (0..8).flat_map(|round| (0..32).map(move |connection| (round, connection)))
    {
        endpoints[0].try_send(ConnectionId(connection), 0, &[round, connection as u8]).unwrap();
    }
    poll_endpoints_until(&mut endpoints, |endpoints| endpoints[1].events.frames.len() == 8 * 32);
    for connection in 0..32 {
        let frames = endpoints[1].events.frames.iter().filter(|(id, ..)| id.0 == connection);
        assert!(
            frames
                .map(|(.., frame)| frame[..].to_vec())
                .eq((0..8).map(|index| [index, connection as u8]))
        );
    }
    assert!(endpoints.iter().all(|endpoint| endpoint.events.errors.is_empty()));
    // The kernel refreshes its counters periodically.
    spin_until_some(&mut endpoints, |endpoints| {
        (endpoints[1].adapters.status().receiver_not_ready > rnr_count).then_some(())
    });
    assert_eq!(
        endpoints[1].verbs.get_receive_buffers(CONNECTION_ID, Lane(0)),
        ReceiveBuffers::Shared(16)
    );
}

fn srq_grows_when_half_of_it_is_in_use() {
    let mut endpoints = [(); 2].map(|()| VerbsEndpoint::new(&Settings::default(), BUDGET_BYTES));
    connect(&mut endpoints, CONNECTION_ID);
    assert_eq!(
        endpoints[1].verbs.get_receive_buffers(CONNECTION_ID, Lane(1)),
        ReceiveBuffers::Shared(8)
    );
    assert!(endpoints[1].get_pinned_bytes("") < 2 << 20);
    let initial_value = read_port_counter("rxe0", "rdma_recvs");
    for _ in 0..6 {
        while endpoints[0].try_send(CONNECTION_ID, 1, &[0; 5000]).is_none() {
            endpoints[0].poll();
        }
    }
    wait_until("all frames are received", || {
        read_port_counter("rxe0", "rdma_recvs") >= initial_value + 6
    });
    poll_endpoints_until(&mut endpoints, |endpoints| {
        endpoints[1].verbs.get_receive_buffers(CONNECTION_ID, Lane(1)) == ReceiveBuffers::Shared(16)
    });
    assert_eq!(endpoints[1].adapters.status().classes[1].low_water_events, 1);
}

/// Sends `frame`, waits for the control messages that it causes, and returns its route.
fn send_and_get_route(
    endpoints: &mut [VerbsEndpoint; 2],
    connection: ConnectionId,
    frame: &[u8],
) -> Route {
    let route = spin_until_some(endpoints, |endpoints| endpoints[0].try_send(connection, 0, frame));
    assert_eq!(spin_until_some(endpoints, |endpoints| endpoints[1].events.frames.pop()).2, frame);
    // The peer's control messages precede this frame on the same lane.
    spin_until_some(endpoints, |endpoints| endpoints[1].try_send(connection, 0, &[0; 1000]));
    spin_until_some(endpoints, |endpoints| endpoints[0].events.frames.pop());
    route
}

fn eager_rdma_starts_at_threshold_and_is_revoked_before_sleep() {
    let settings = Settings { eager_rdma_threshold: 5, eager_rdma_slots: 3, ..Settings::default() };
    let mut endpoints = [(); 2].map(|()| VerbsEndpoint::new(&settings, BUDGET_BYTES));
    connect(&mut endpoints, CONNECTION_ID);
    let routes = [1, 8, 8, 8, 8, 8, 200, 496, 497, 8, 8, 8].map(|len| {
        send_and_get_route(&mut endpoints, CONNECTION_ID, &pattern::generate(len, len as u64))
            == Route::EagerRdma
    });
    assert_eq!(routes.map(u8::from), [0, 0, 0, 0, 0, 1, 1, 1, 0, 1, 1, 1]);
    assert_eq!(endpoints[1].adapters.status().eager_frames_received, 6);

    // A frame that is written while the reader goes to sleep still wakes it.
    endpoints[1].verbs.prepare_sleep();
    assert_eq!(endpoints[0].try_send(CONNECTION_ID, 0, b"crossing"), Some(Route::EagerRdma));
    poll_endpoints_until(&mut endpoints, |endpoints| {
        endpoints[1].adapters.status().assigned_ring_count == 0
    });
    assert_eq!(drain_frames(&mut endpoints[1]), [b"crossing"]);
    assert_eq!(send_and_get_route(&mut endpoints, CONNECTION_ID, b"after"), Route::ReceiveQueue);
}

fn idle_eager_ring_is_reassigned_unless_eager_rdma_is_disabled() {
    let build_with_eager_peers = |eager_rdma_peers| {
        VerbsEndpoint::new(
            &Settings { eager_rdma_peers, eager_rdma_threshold: 2, ..Settings::default() },
            BUDGET_BYTES,
        )
    };
    let is_promoted = |endpoints: &mut _, connection, max_frames| {
        (0..max_frames).any(|_| {
            send_and_get_route(endpoints, ConnectionId(connection), b"x") == Route::EagerRdma
        })
    };
    let mut endpoints = [build_with_eager_peers(1), build_with_eager_peers(1)];
    (0..2).for_each(|connection| connect(&mut endpoints, ConnectionId(connection)));
    assert!(is_promoted(&mut endpoints, 0, 3) && !is_promoted(&mut endpoints, 1, 20));
    assert!(is_promoted(&mut endpoints, 1, 300) && !is_promoted(&mut endpoints, 0, 20));
    assert_eq!(endpoints[1].get_pinned_bytes("rings"), endpoints[1].adapters.sizing().ring_bytes);
    for peers in [[0, 1], [1, 0]] {
        let mut endpoints = peers.map(build_with_eager_peers);
        connect(&mut endpoints, CONNECTION_ID);
        assert!(!is_promoted(&mut endpoints, 0, 20));
    }
}

fn registration_cache_respects_its_limit_and_unpins_on_deregister() {
    const CHUNK_BYTES: usize = 64 << 10;
    let settings = Settings { cache_bytes: Some(4 * CHUNK_BYTES as u64), ..Settings::default() };
    let mut endpoints = [(); 2].map(|()| VerbsEndpoint::new(&settings, BUDGET_BYTES));
    connect(&mut endpoints, CONNECTION_ID);
    let initial_value = read_pinned_bytes(std::process::id());
    for round in 0..24 {
        let (chunk_id, start) = (ChunkId(round as u32), (round * CHUNK_BYTES) as u64);
        let (bytes, head) = (pattern::generate(CHUNK_BYTES, round as u64), CHUNK_BYTES - 1000);
        let source = [
            endpoints[0].map_chunk(start + 1000, head),
            endpoints[0].map_chunk(start + CHUNK_BYTES as u64, 1000),
        ];
        source[0].bytes.write(0, &bytes[..head]);
        source[1].bytes.write(0, &bytes[head..]);
        let target = endpoints[1].map_chunk(start, CHUNK_BYTES);
        let grant = wait_until_some(&mut endpoints, |endpoints| {
            unwrap_unless_retry(endpoints[1].verbs.grant(CONNECTION_ID, chunk_id, &target))
        });
        wait_until_some(&mut endpoints, |endpoints| {
            unwrap_unless_retry(endpoints[0].verbs.write(CONNECTION_ID, chunk_id, grant, &source))
        });
        poll_endpoints_until(&mut endpoints, |[from, to]| {
            from.events.written_chunks.contains(&chunk_id)
                && to.events.received_chunks.contains(&chunk_id)
        });
        let mut received = Vec::new();
        target.bytes.append_to(&mut received);
        assert!(received == bytes);
        assert!(
            read_pinned_bytes(std::process::id()) <= initial_value + 2 * 4 * CHUNK_BYTES as u64
        );
    }
    let status = endpoints[0].adapters.status();
    assert_eq!((status.cache_misses, status.cache_hits, status.cache_evictions), (25, 23, 21));
    for endpoint in &mut endpoints {
        assert!(endpoint.verbs.deregister(JobInstance(1), AreaId(0), 0..u64::MAX));
    }
    spin_until_some(&mut endpoints, |endpoints| {
        endpoints.iter().all(|endpoint| endpoint.get_pinned_bytes("cache") == 0).then_some(())
    });
    assert!(read_pinned_bytes(std::process::id()) <= initial_value);
}

fn unwrap_unless_retry<T>(result: Result<T, PinError>) -> Option<T> {
    (!matches!(result, Err(PinError::Retry))).then(|| result.unwrap())
}

fn failed_and_abandoned_connections_release_queue_pairs_and_buffers() {
    // With four buffers, a leak of even a few would stop all traffic.
    let mut endpoints = ["S,1024,4:P,4096,4", "S,1024,4:S,4096,4"].map(VerbsEndpoint::with_queues);
    let target = endpoints[1].map_chunk(0, 4096);
    for round in 1..=30 {
        drop(run_handshake(&endpoints));
        connect(&mut endpoints, CONNECTION_ID);
        wait_until_some(&mut endpoints, |endpoints| {
            unwrap_unless_retry(endpoints[1].verbs.grant(CONNECTION_ID, ChunkId(0), &target))
        });
        for lane in [0, 1, 1, 1, 1, 1, 0, 1] {
            let frame = vec![0; [100, 4000][lane]];
            wait_until_some(&mut endpoints, |endpoints| {
                endpoints[0].try_send(CONNECTION_ID, lane, &frame)
            });
        }
        poll_endpoints_until(&mut endpoints, |endpoints| endpoints[1].events.frames.len() >= 3);
        endpoints[1].verbs.inject_failure(CONNECTION_ID);
        poll_endpoints_until(&mut endpoints, |endpoints| endpoints[1].events.errors.len() == round);
        endpoints.iter_mut().for_each(|endpoint| endpoint.verbs.close(CONNECTION_ID));
        poll_endpoints_until(&mut endpoints, |endpoints| {
            endpoints.iter().all(|endpoint| endpoint.events.closed_count == round)
        });
        endpoints[1].events.frames.clear();
    }
    poll_endpoints_until(&mut endpoints, |endpoints| {
        endpoints.iter().all(|endpoint| endpoint.adapters.status().queue_pairs == 0)
    });
    assert_eq!(endpoints[0].get_pinned_bytes("receive"), 4 * 1024);
    assert!(endpoints[1].verbs.deregister(JobInstance(1), AreaId(0), 0..u64::MAX));
    spin_until_some(&mut endpoints, |endpoints| {
        (endpoints[1].get_pinned_bytes("cache") == 0).then_some(())
    });
}

fn dead_path_probes_do_not_block_other_connections() {
    const DEAD_PATH_COUNT: usize = 8;
    let settings = Settings { timeout: 31, ..Settings::default() };
    let endpoints = [(); 2].map(|()| VerbsEndpoint::new(&settings, BUDGET_BYTES));
    let mut handshakes = Vec::from_iter((0..=DEAD_PATH_COUNT).map(|_| exchange_routes(&endpoints)));
    let ([_initiator, mut healthy_listener], healthy_routes) = handshakes.pop().unwrap();
    std::thread::scope(|scope| {
        let probes = handshakes.into_iter().map(|([_, mut listener], mut routes)| {
            // No queue pair has this number, so nothing answers.
            routes.routes[0].queue_pair.as_mut().unwrap().number = 0xf0_0000;
            scope.spawn(move || assert!(listener.probe_routes(&routes).is_err()))
        });
        let probes: Vec<_> = probes.collect();
        std::thread::sleep(std::time::Duration::from_millis(500));
        healthy_listener.probe_routes(&healthy_routes).unwrap();
        assert!(
            probes.iter().all(|probe| !probe.is_finished()),
            "the healthy connection waited for a dead path"
        );
    });
}
