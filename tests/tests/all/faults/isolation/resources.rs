//! One user at a limit of the service leaves the service usable for the others.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use trunkline::{Endpoint, Source};
use trunkline_proto::address::{Address, Contact};
use trunkline_proto::ids::{EndpointId, NodeId};
use trunkline_tests::{Cluster, WAIT_TIMEOUT, wait_until};

use super::{OTHER_UID, OWNER_UID, allow_all_users, rerun_as_root, run_as_user};
use crate::open_jobs::exchange_messages;

fn start_with_descriptor_limit(node_count: usize, limit: usize, settings: &[&str]) -> Cluster {
    let mut cluster = Cluster::start(0, &[]);
    (0..node_count)
        .for_each(|_| cluster.add_node(&["prlimit", &format!("--nofile={limit}")], settings));
    allow_all_users(&cluster);
    cluster
}

#[test]
fn descriptor_share_limits_one_users_endpoints_across_restart() {
    if rerun_as_root() {
        return;
    }
    for job_count in [1, 200] {
        let mut cluster = start_with_descriptor_limit(1, 256, &[]);
        let socket = cluster.nodes[0].socket.clone();
        let open_endpoint =
            |index: usize| Endpoint::open_at(&socket, &(index % job_count).to_string());
        let mut quota_endpoints: Vec<_> = run_as_user(OTHER_UID, || {
            (0..200).map_while(|index| open_endpoint(index).ok()).collect()
        });
        assert!((25..200).contains(&quota_endpoints.len()), "{}", quota_endpoints.len());
        let mut other_endpoints =
            run_as_user(OWNER_UID, || [(); 8].map(|()| cluster.open_endpoint(0, "other")));

        cluster.nodes[0].restart();
        let refusal = run_as_user(OTHER_UID, || open_endpoint(0).unwrap_err().to_string());
        assert!(refusal.contains("user 1002 holds"), "{refusal}");
        for (uid, endpoints) in
            [(OTHER_UID, &mut quota_endpoints[..]), (OWNER_UID, &mut other_endpoints[..])]
        {
            run_as_user(uid, || {
                wait_until("the endpoint has resumed", || endpoints[0].publish("resumed").is_ok());
            });
        }
        // Closing needs the service, so it must be done under the endpoints' own user ids.
        run_as_user(OTHER_UID, move || drop(quota_endpoints));
        run_as_user(OWNER_UID, move || drop(other_endpoints));
    }
}

#[test]
fn idle_connections_do_not_exhaust_other_users_descriptors() {
    if rerun_as_root() {
        return;
    }
    let cluster = start_with_descriptor_limit(1, 256, &[]);
    let socket = &cluster.nodes[0].socket;
    let _idle_connections: Vec<_> =
        run_as_user(OTHER_UID, || (0..300).map(|_| UnixStream::connect(socket).unwrap()).collect());
    run_as_user(OWNER_UID, || cluster.open_endpoint(0, "other").close().unwrap());
}

#[test]
fn idle_metrics_connections_are_evicted_per_user() {
    if rerun_as_root() {
        return;
    }
    let cluster = Cluster::start(1, &[]);
    let connect_client = || TcpStream::connect(cluster.nodes[0].metrics_address.unwrap()).unwrap();
    let mut idle_connections: Vec<_> =
        run_as_user(OTHER_UID, || (0..40).map(|_| connect_client()).collect());
    assert_eq!(cluster.nodes[0].get_metric("trunkline_healthy", &[]), 1.0);
    idle_connections[0].set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    assert_eq!(idle_connections[0].read(&mut [0]).unwrap(), 0);
    // The scrape was answered without waiting for the idle connections to time out.
    idle_connections[31].set_nonblocking(true).unwrap();
    assert!(idle_connections[31].read(&mut [0]).is_err());
}

#[test]
fn unresponsive_addresses_do_not_block_other_users_trunks() {
    if rerun_as_root() {
        return;
    }
    let cluster = start_with_descriptor_limit(2, 1024, &["log_level=warn"]);
    let unresponsive_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let unresponsive_address = unresponsive_listener.local_addr().unwrap();
    let mut stale_sender = run_as_user(OTHER_UID, || cluster.open_endpoint(0, "misled"));
    for node in 1..=400 {
        let id = EndpointId { node: NodeId(node), ..stale_sender.address().id() };
        let peer = stale_sender.connect(&Address::new(
            id,
            Contact::new(unresponsive_address.port(), [unresponsive_address.ip()]),
        ));
        stale_sender.send(peer.unwrap(), 0, &[0u8]).unwrap();
    }
    wait_until("all trunks are connecting", || {
        stale_sender.try_probe(Source::Any, 0).unwrap();
        cluster.nodes[0].get_metric("trunkline_trunks_connecting", &[]) == 400.0
    });
    // Closing would wait for those messages.
    std::mem::forget(stale_sender);
    run_as_user(OWNER_UID, || {
        exchange_messages(
            &mut cluster.open_endpoint(0, "job"),
            &mut cluster.open_endpoint(1, "job"),
        )
    });
    // It did not have to wait for their link_timeout.
    assert_eq!(cluster.nodes[0].get_metric("trunkline_trunks_connecting", &[]), 400.0);
}
