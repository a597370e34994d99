//! What a block cache needs: existing memory, batches, deadlines, and recovery from stuck peers.
//!
//! A blocking endpoint on which no call is made is a stuck peer.

mod asynchronous;
mod reconnect;
mod stopped_service;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};
use trunkline::asynchronous::CancellationToken;
use trunkline::{
    Ending, Endpoint, Error, Handle, OwnedSlice, OwnedSliceMut, Peer, RetryAdvice, SendTag, Source,
    TransferRange,
};
use trunkline_tests::{Cluster, Node, WAIT_TIMEOUT, pattern};

use crate::faults::start_cluster_on_veth;
use crate::open_jobs::exchange_messages;

const SHORT_TIMEOUT: Duration = Duration::from_millis(20);
const LARGE_BYTES: usize = 3 << 20;

/// A client on `node`, a server on node 0, and the server as the client's peer.
fn open_pair(cluster: &Cluster, node: usize) -> (Endpoint, Endpoint, Peer) {
    let (mut client, server) =
        (cluster.open_endpoint(node, "cache"), cluster.open_endpoint(0, "cache"));
    let peer = client.connect(&server.address()).unwrap();
    (client, server, peer)
}

/// Runs `test` in parallel for a client on the server's node and for one on another.
fn run_on_both_paths(test: impl Fn(Endpoint, Endpoint, Peer) + Sync) {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    std::thread::scope(|scope| {
        for (client, server, peer) in [0, 1].map(|node| open_pair(&cluster, node)) {
            let test = &test;
            scope.spawn(move || test(client, server, peer));
        }
    });
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

/// Polls `future` once, and drops it.
fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Runs `call` on another thread, and panics if it has not returned after `WAIT_TIMEOUT`.
#[track_caller]
fn run_with_timeout<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    let thread = std::thread::spawn(call);
    trunkline_tests::wait_until("the call has returned", || thread.is_finished());
    thread.join().unwrap()
}

/// Sends `SIGSTOP`, and waits until all threads of the service have stopped.
fn stop_service(node: &mut Node) {
    node.process.send_signal(Signal::STOP);
    let pid = Pid::from_raw(node.process.id() as i32).unwrap();
    waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
}

#[test]
fn batch_moves_ranges_of_existing_memory() {
    const COUNT: usize = 20_000;
    struct Pool(Vec<u64>);
    let ranges: Vec<TransferRange> =
        (0..COUNT).map(|index| (8 * index, 8 * (COUNT - 1 - index), 8).into()).collect();
    run_on_both_paths(|client, server, _| {
        let (client, server) = (client.into_async().unwrap(), server.into_async().unwrap());
        let heap_window = server.expose_mut(vec![0u64; COUNT].into_boxed_slice()).unwrap();
        let region_window = server.expose_mut(server.alloc::<u64>(COUNT).unwrap()).unwrap();
        let pool = Arc::new(Pool((0..COUNT as u64).collect()));
        for handle in [heap_window.handle(), region_window.handle()] {
            let handle: Handle = handle.to_text().parse().unwrap();
            let source = OwnedSlice::new(pool.clone(), |pool| &pool.0[..]);
            block_on(client.put_ranges(&handle, &ranges, source, Some(SendTag::new(9)))).0.unwrap();
            block_on(server.recv(Source::Any, 9, Vec::<u8>::new())).0.unwrap();
            let (result, first) = block_on(client.get(&handle, 0, vec![0u64]));
            assert_eq!((result.unwrap(), first[0]), ((), COUNT as u64 - 1));

            let target = OwnedSliceMut::new(Pool(vec![0; COUNT]), |pool| &mut pool.0[..]);
            let (result, target) = block_on(client.get_ranges(&handle, &ranges, target, None));
            result.unwrap();
            assert!(target.into_owner().0 == pool.0);
            let error =
                block_on(client.get_ranges(&handle, &ranges, vec![0u8; 8], None)).0.unwrap_err();
            assert!(error.to_string().starts_with("range 1: local offset 8"), "{error}");
        }
        assert_eq!(Arc::strong_count(&pool), 1);
    });
}

#[test]
fn timeout_returns_heap_buffers_and_keeps_the_peer() {
    run_on_both_paths(|mut client, mut server, peer| {
        let window = server.expose_mut(pattern::generate(LARGE_BYTES, 1)).unwrap();
        let ranges = [(0, 0, 8).into(), (8, 8, LARGE_BYTES - 8).into()];
        let requests = [
            client.irecv(peer, 0, vec![0u8; 8]),
            client.isend(peer, 0, vec![0u8; LARGE_BYTES]),
            client.iget(&window.handle(), &ranges, vec![0u8; LARGE_BYTES], Some(SendTag::new(9))),
            client.iput(&window.handle(), &ranges, pattern::generate(LARGE_BYTES, 1), None),
        ];
        let buffers = requests.map(|request| {
            let (result, mut buffer) = client.wait_or_cancel(request, SHORT_TIMEOUT);
            assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");
            buffer.fill(7);
            buffer
        });
        let mut contents = vec![0u8; LARGE_BYTES];
        server.progress_during(|| client.get(&window.handle(), 0, &mut contents)).unwrap().unwrap();
        pattern::assert_matches(&contents, 1);
        assert!(buffers.iter().flatten().all(|&byte| byte == 7));
        assert_eq!(server.try_probe(Source::Any, 9).unwrap(), None);
        server.progress_during(|| client.close()).unwrap().unwrap();
    });
}

#[test]
fn timeout_of_a_region_send_disconnects_the_peer_until_it_is_reconnected() {
    run_on_both_paths(|mut client, mut server, peer| {
        // Enough messages for a fast ring or a direct connection.
        let old_client = server.connect(&client.address()).unwrap();
        for _ in 0..2000 {
            client.send(peer, 5, &[0u8]).unwrap();
            server.recv(old_client, 5, &mut [0u8]).unwrap();
            server.send(old_client, 5, &[0u8]).unwrap();
            client.recv(peer, 5, &mut [0u8]).unwrap();
        }
        let region = client.alloc::<u8>(LARGE_BYTES).unwrap();
        let request = client.isend(peer, 0, region);
        let message = server.claim(old_client, 0).unwrap();
        let (result, mut region) = client.wait_or_cancel(request, SHORT_TIMEOUT);
        assert_eq!(result.unwrap_err().get_retry_advice(), RetryAdvice::AfterReconnect);
        region.fill(7);
        let error = server.recv_claimed(message, &mut vec![0u8; LARGE_BYTES]).unwrap_err();
        assert!(matches!(&error, Error::Gone(gone) if gone.ending == Ending::Lost), "{error}");

        assert!(matches!(client.reconnect(peer, SHORT_TIMEOUT), Err(Error::TimedOut)));
        let new_peer =
            server.progress_during(|| client.reconnect(peer, WAIT_TIMEOUT)).unwrap().unwrap();
        assert_ne!(new_peer, peer);
        server.forget(old_client).unwrap();
        exchange_messages(&mut client, &mut server);
        exchange_messages(&mut server, &mut client);
    });
}

#[test]
fn both_sides_can_reconnect_at_once() {
    run_on_both_paths(|mut client, mut server, _| {
        for _ in 0..3 {
            exchange_messages(&mut client, &mut server);
            let addresses = [server.address(), client.address()];
            let [mut client_task, mut server_task] =
                [(client, addresses[0]), (server, addresses[1])].map(|(mut endpoint, address)| {
                    let peer = endpoint.connect(&address).unwrap();
                    endpoint.disconnect(peer).unwrap();
                    (endpoint, peer)
                });
            let barrier = std::sync::Barrier::new(2);
            std::thread::scope(|scope| {
                for (endpoint, peer) in [&mut client_task, &mut server_task] {
                    scope.spawn(|| {
                        endpoint.reconnect(*peer, WAIT_TIMEOUT).unwrap();
                        endpoint.progress_during(|| barrier.wait()).unwrap();
                    });
                }
            });
            (client, server) = (client_task.0, server_task.0);
            exchange_messages(&mut server, &mut client);
        }
    });
}

#[test]
fn async_calls_end_at_their_timeout_or_cancellation() {
    run_on_both_paths(|client, mut server, peer| {
        let (client, window) =
            (client.into_async().unwrap(), server.expose_mut(vec![0u64]).unwrap());
        let (limited, handle) = (client.with_timeout(SHORT_TIMEOUT), window.handle());
        assert!(matches!(block_on(limited.recv(peer, 0, vec![0u8])).0, Err(Error::TimedOut)));
        assert!(matches!(block_on(limited.fetch_add(&handle, 0, 1u64)), Err(Error::TimedOut)));
        assert!(matches!(block_on(limited.departure()), Err(Error::TimedOut)));

        let token = CancellationToken::new();
        let cancellable = client.with_cancellation(token.clone());
        let ((result, buffer), ()) = block_on(async {
            tokio::join!(cancellable.get(&handle, 0, vec![5u64]), async { token.cancel() })
        });
        assert!(matches!(result, Err(Error::Cancelled)) && buffer == [5]);

        let send = client.send(peer, 0, vec![0u8; LARGE_BYTES]);
        let ((result, _), disconnect_result) =
            block_on(async { tokio::join!(send, client.disconnect(peer)) });
        assert!(disconnect_result.is_ok() && matches!(result, Err(Error::Gone(_))), "{result:?}");
        server.progress_during(|| block_on(client.reconnect(peer, WAIT_TIMEOUT))).unwrap().unwrap();
        server.progress_during(|| block_on(client.get(&handle, 0, buffer))).unwrap().0.unwrap();
    });
}

#[test]
fn close_ends_although_the_peer_never_receives() {
    run_on_both_paths(|mut client, mut server, peer| {
        let request = client.isend(peer, 0, vec![0u8; LARGE_BYTES]);
        server.probe(Source::Any, 0).unwrap();
        assert!(matches!(client.close_timeout(SHORT_TIMEOUT), Err(Error::TimedOut)));
        drop(request);
        assert_eq!(server.departure(WAIT_TIMEOUT).unwrap().ending, Ending::Died);
    });
}

#[test]
fn deadline_holds_in_a_partition_and_handles_work_after_it() {
    let (network, cluster) = start_cluster_on_veth("link_timeout=60s");
    let (mut client, mut server, peer) = open_pair(&cluster, 1);
    let mut blocks = server.alloc::<u8>(LARGE_BYTES).unwrap();
    blocks.copy_from_slice(&pattern::generate(LARGE_BYTES, 2));
    let (window, ranges) = (server.expose(blocks).unwrap(), [(0, 0, LARGE_BYTES).into()]);
    exchange_messages(&mut client, &mut server);

    network.hosts[0].run_shell("ip link set eth0 down");
    let (start_time, buffer) = (Instant::now(), client.alloc::<u8>(LARGE_BYTES).unwrap());
    let request = client.iget(&window.handle(), &ranges, buffer, None);
    let (result, buffer) = client.wait_or_cancel(request, SHORT_TIMEOUT);
    assert_eq!(result.unwrap_err().get_retry_advice(), RetryAdvice::AfterReconnect);
    assert!(start_time.elapsed() < Duration::from_secs(60), "it waited for link_timeout");

    network.hosts[0].run_shell("ip link set eth0 up");
    server.progress_during(|| client.reconnect(peer, WAIT_TIMEOUT)).unwrap().unwrap();
    let request = client.iget(&window.handle(), &ranges, buffer, None);
    let (result, buffer) = client.wait(request);
    result.unwrap();
    pattern::assert_matches(&buffer, 2);
    exchange_messages(&mut server, &mut client);
}

#[test]
fn endpoints_reconnect_after_link_timeout() {
    let (network, mut cluster) = start_cluster_on_veth("link_timeout=2s");
    let (mut client, mut server, peer) = open_pair(&cluster, 1);
    exchange_messages(&mut client, &mut server);
    network.hosts[0].run_shell("ip link set eth0 down");
    for endpoint in [&mut client, &mut server] {
        assert_eq!(endpoint.departure(WAIT_TIMEOUT).unwrap().ending, Ending::Lost);
    }
    network.hosts[0].run_shell("ip link set eth0 up");
    let reconnect = || {
        trunkline_tests::wait_until("the peer is reconnected", || {
            client.reconnect(peer, WAIT_TIMEOUT).is_ok()
        })
    };
    server.progress_during(reconnect).unwrap();
    exchange_messages(&mut client, &mut server);
    // The next service must not be told to reject the peer.
    cluster.nodes[0].restart();
    exchange_messages(&mut server, &mut client);
}
