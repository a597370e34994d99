//! Async calls that a stuck peer must not block.

use std::pin::pin;

use trunkline::asynchronous::{CancellationToken, Endpoint};
use trunkline::{Ending, Error, Source};
use trunkline_tests::{Cluster, WAIT_TIMEOUT, pattern};

use super::{
    LARGE_BYTES, SHORT_TIMEOUT, block_on, open_pair, poll_once, run_on_both_paths, run_with_timeout,
};

/// Closes an endpoint with an unmatched send, through the clone that `add_limit` returns.
fn check_limited_close(add_limit: impl Fn(&Endpoint) -> Endpoint + Sync, expected_error: Error) {
    run_on_both_paths(|client, mut server, peer| {
        let client = client.into_async().unwrap();
        assert!(poll_once(client.send(peer, 0, vec![0u8; LARGE_BYTES])).is_pending());
        server.probe(Source::Any, 0).unwrap();
        block_on(client.flush()).unwrap();
        let limited = add_limit(&client);
        drop(client);
        let error = run_with_timeout(move || block_on(limited.close())).unwrap_err();
        assert_eq!(error.to_string(), expected_error.to_string());
        assert_eq!(server.departure(WAIT_TIMEOUT).unwrap().ending, Ending::Died);
    });
}

#[test]
fn close_ends_at_its_cancellation() {
    let add_cancellation = |client: &Endpoint| {
        let token = CancellationToken::new();
        let cancellable = client.with_cancellation(token.clone());
        std::thread::spawn(move || {
            std::thread::sleep(SHORT_TIMEOUT);
            token.cancel();
        });
        cancellable
    };
    check_limited_close(add_cancellation, Error::Cancelled);
}

#[test]
fn dropped_receive_withholds_only_its_senders_messages() {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let (mut stuck_client, server, peer) = open_pair(&cluster, 1);
    let server = server.into_async().unwrap().with_timeout(WAIT_TIMEOUT);
    let _request = stuck_client.isend(peer, 0, pattern::generate(LARGE_BYTES, 1));
    stuck_client.send(peer, 0, &[2u8]).unwrap();
    stuck_client.send(peer, 1, &[0u8]).unwrap();
    block_on(server.probe(Source::Any, 1)).unwrap();
    let receive = || server.recv(Source::Any, 0, vec![0u8; LARGE_BYTES]);
    assert!(poll_once(receive()).is_pending());

    let mut healthy_client = cluster.open_endpoint(1, "cache");
    let peer = healthy_client.connect(&server.address()).unwrap();
    healthy_client.send(peer, 0, &[3u8]).unwrap();
    let (result, buffer) = block_on(receive());
    assert_eq!((result.unwrap().len, buffer[0]), (1, 3));
    assert!(poll_once(receive()).is_pending());

    let [first, second] =
        stuck_client.progress_during(|| [(); 2].map(|()| block_on(receive()))).unwrap();
    assert_eq!((first.0.unwrap().len, second.0.unwrap().len, second.1[0]), (LARGE_BYTES, 1, 2));
    pattern::assert_matches(&first.1, 1);
}

#[test]
fn close_ends_at_the_timeout_of_its_clone() {
    check_limited_close(|client| client.with_timeout(SHORT_TIMEOUT), Error::TimedOut);
}

#[test]
fn revocation_timeout_detaches_only_its_own_window() {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let (mut client, server, peer) = open_pair(&cluster, 1);
    let server = server.into_async().unwrap();
    let windows = [(); 2].map(|()| server.expose_mut(vec![0u8; LARGE_BYTES]).unwrap());
    let (data, ranges) = (pattern::generate(LARGE_BYTES, 1), [(0, 0, LARGE_BYTES).into()]);
    let requests =
        windows.each_ref().map(|window| client.iput(&window.handle(), &ranges, data.clone(), None));
    client.send(peer, 0, &[0u8]).unwrap();
    block_on(server.probe(Source::Any, 0)).unwrap();

    let [timed_out_window, other_window] = windows;
    let mut other_revocation = pin!(server.revoke(other_window));
    assert!(poll_once(other_revocation.as_mut()).is_pending());
    block_on(server.with_timeout(SHORT_TIMEOUT).revoke(timed_out_window)).unwrap();
    assert_eq!(requests.map(|request| client.wait(request).0.is_ok()), [false, true]);
    pattern::assert_matches(&block_on(other_revocation).unwrap(), 1);
}
