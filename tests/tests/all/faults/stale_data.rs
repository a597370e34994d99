//! No fault makes a receive return wrong data, or lets a peer write a buffer after its release.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{scope, sleep};
use std::time::Duration;

use rustix::process::Signal;
use trunkline::{Collective, Error, Source};
use trunkline_tests::{Cluster, WAIT_TIMEOUT, recovery, wait_until};

use super::TCP;
use crate::peers::start_joining;

#[test]
fn staging_of_a_failed_send_is_not_read() {
    recovery::check_reuse_of_staging(&[TCP], false);
}

#[test]
fn region_of_a_failed_send_is_not_read() {
    recovery::check_reuse_of_region(&[TCP], false);
}

#[test]
fn reused_pages_in_a_socket_buffer_are_not_accepted() {
    recovery::check_reuse_of_region(&[TCP], true);
}

#[test]
fn restart_during_join_loses_no_message() {
    for new_engine_count in [1, 5] {
        recovery::check_restart_during_join(&[TCP], new_engine_count);
    }
}

#[test]
fn atomic_is_applied_once_across_a_change_of_engines() {
    recovery::check_atomic_across_engines(&[TCP]);
}

#[test]
fn open_endpoint_cannot_send_to_a_rank() {
    let cluster = Cluster::start(2, &[TCP]);
    let ranks = [0, 1].map(|node| start_joining(&cluster, node, node as u32, 2));
    let [mut sender, mut receiver] = ranks.map(|rank| rank.wait().unwrap());
    for node in [0, 1] {
        let error = cluster.open_endpoint(node, "tool").connect(&receiver.address()).unwrap_err();
        assert!(error.to_string().contains("is a rank of a ranked job"), "{error}");
    }
    sender.send(1, 7, b"genuine").unwrap();
    let mut buffer = [0u8; 7];
    receiver.recv(0, 7, &mut buffer).unwrap();
    assert_eq!(&buffer, b"genuine");
}

#[test]
fn forgotten_peer_id_is_never_reused() {
    let cluster = Cluster::start(2, &[TCP]);
    let (mut server, mut forgotten_peers) = (cluster.open_endpoint(0, "store"), Vec::new());
    for node in [0, 1, 0, 1] {
        let mut client = cluster.open_endpoint(node, "store");
        let peer = client.connect(&server.address()).unwrap();
        client.send(peer, 1, &[1u8]).unwrap();
        let source = server.recv(Source::Any, 1, &mut [0u8]).unwrap().source;
        for &stale_peer in &forgotten_peers {
            assert!(matches!(server.send(stale_peer, 2, &[2u8]), Err(Error::NoSuchPeer(_))));
            assert!(matches!(server.try_probe(stale_peer, 2), Err(Error::NoSuchPeer(_))));
            assert!(matches!(server.forget(stale_peer), Err(Error::NoSuchPeer(_))));
        }
        client.close().unwrap();
        assert_eq!(server.departure(WAIT_TIMEOUT).expect("no departure was reported").peer, source);
        server.forget(source).unwrap();
        forgotten_peers.push(source);
    }
}

fn sample_pages(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().step_by(4096).rev().copied().collect()
}

#[test]
fn local_put_ends_before_failed_endpoint_revokes_window() {
    const WINDOW_BYTES: usize = 60 << 20;
    for _ in 0..3 {
        let mut cluster = Cluster::start(1, &["restart_timeout=100ms"]);
        let [mut owner, mut writer] = [(); 2].map(|()| cluster.open_endpoint(0, "job"));
        let region = owner.alloc::<u8>(WINDOW_BYTES).unwrap();
        let window = owner.expose_mut(region).unwrap();
        let (handle, payloads) = (window.handle(), [1u8, 2].map(|byte| vec![byte; WINDOW_BYTES]));
        cluster.nodes[0].stop(Signal::KILL);
        scope(|scope| {
            let put_thread = scope.spawn(|| {
                payloads.iter().cycle().find_map(|payload| writer.put(&handle, 0, payload).err())
            });
            let error = owner.recv(Source::Any, 0, &mut [0u8]).unwrap_err();
            assert!(matches!(error, Error::ServiceLost(_)), "{error}");
            let region = owner.revoke(window).unwrap();
            let returned_pages = sample_pages(&region);
            put_thread.join().unwrap();
            assert!(
                sample_pages(&region) == returned_pages,
                "the buffer changed after its revocation"
            );
        });
    }
}

#[test]
fn remote_put_ends_before_failed_rank_revokes_window() {
    const WINDOW_BYTES: usize = 32 << 20;
    let cluster = Cluster::start(2, &[TCP, "job_rate_limit=4MiB"]);
    let ranks = [0, 1].map(|node| start_joining(&cluster, node, node as u32, 2));
    let [mut owner, mut writer] = ranks.map(|rank| rank.wait().unwrap());
    let region = owner.alloc::<u8>(WINDOW_BYTES).unwrap();
    let window = owner.expose_mut(region).unwrap();
    let (handle, mut payload) = (window.handle(), writer.alloc::<u8>(WINDOW_BYTES).unwrap());
    payload.fill(1);
    scope(|scope| {
        scope.spawn(|| {
            let add_bytes = |left: u8, right: u8| left + right;
            let reduction =
                writer.start(Collective::allreduce(&writer.world(), vec![1u8], add_bytes));
            writer.is_finished(&reduction);
            writer.put(&handle, 0, &payload).unwrap_err();
        });
        wait_until("the put has begun", || {
            let mut first_byte = [0u8];
            window.read(0, &mut first_byte).unwrap();
            first_byte == [1]
        });
        let failing_operator = |_: u8, _: u8| -> u8 { panic!("the operator fails") };
        catch_unwind(AssertUnwindSafe(|| owner.allreduce(&mut [1u8], failing_operator)))
            .unwrap_err();
        let region = owner.revoke(window).unwrap();
        let returned_pages = sample_pages(&region);
        sleep(Duration::from_millis(500));
        assert!(sample_pages(&region) == returned_pages, "the buffer changed after its revocation");
    });
}
