//! Attempts to reconnect that time out or are cancelled.

use std::time::Duration;

use rustix::process::Signal;
use trunkline::{Endpoint, Error, Source};
use trunkline_tests::{Cluster, WAIT_TIMEOUT};

use super::{SHORT_TIMEOUT, block_on, open_pair, poll_once, run_on_both_paths, stop_service};
use crate::open_jobs::exchange_messages;

/// Long enough for a request to be sent, or for an endpoint to serve one that has arrived.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(600);

#[test]
fn expired_request_does_not_disconnect_a_reconnected_peer() {
    run_on_both_paths(|client, server, _| {
        // The endpoint with the lower id defers requests during its own attempt.
        let mut endpoints = [client, server];
        endpoints.sort_by_key(|endpoint: &Endpoint| {
            let id = endpoint.address().id();
            (id.node.0, id.job.0, id.number.0)
        });
        let [mut lower, mut higher] = endpoints;
        exchange_messages(&mut lower, &mut higher);
        let peer = higher.connect(&lower.address()).unwrap();
        let old_peer = lower.connect(&higher.address()).unwrap();
        assert!(matches!(higher.reconnect(peer, REQUEST_TIMEOUT), Err(Error::TimedOut)));

        let reconnect = || lower.reconnect(old_peer, WAIT_TIMEOUT);
        let new_peer = higher.progress_during(reconnect).unwrap().unwrap();
        let request = lower.irecv(new_peer, 9, vec![0u8]);
        assert!(!lower.wait_timeout(&request, REQUEST_TIMEOUT), "{:?}", lower.wait(request).0);
        exchange_messages(&mut higher, &mut lower);
    });
}

#[test]
fn reconnect_times_out_while_the_service_is_stopped() {
    let mut cluster = Cluster::start(2, &["transport=tcp"]);
    let (mut client, mut server, peer) = open_pair(&cluster, 1);
    client.disconnect(peer).unwrap();
    stop_service(&mut cluster.nodes[1]);
    let result = client.reconnect(peer, SHORT_TIMEOUT);
    assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");
    let client = client.into_async().unwrap();
    let result = block_on(client.reconnect(peer, SHORT_TIMEOUT));
    assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");

    cluster.nodes[1].process.send_signal(Signal::CONT);
    server.progress_during(|| block_on(client.reconnect(peer, WAIT_TIMEOUT))).unwrap().unwrap();
}

#[test]
fn reconnect_can_be_retried_after_its_future_is_dropped() {
    run_on_both_paths(|mut client, mut server, peer| {
        client.disconnect(peer).unwrap();
        let client = client.into_async().unwrap();
        assert!(poll_once(client.reconnect(peer, WAIT_TIMEOUT)).is_pending());
        let result = block_on(client.reconnect(peer, SHORT_TIMEOUT));
        assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");

        let reconnect = || block_on(client.reconnect(peer, WAIT_TIMEOUT));
        let peer = server.progress_during(reconnect).unwrap().unwrap();
        let send = || block_on(client.send(peer, 0, vec![7u8])).0;
        server.progress_during(send).unwrap().unwrap();
        server.recv(Source::Any, 0, &mut [0u8]).unwrap();
    });
}
