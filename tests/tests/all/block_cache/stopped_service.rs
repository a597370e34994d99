//! Calls with a timeout while the endpoint's own service is stopped.

use std::time::Duration;

use rustix::process::Signal;
use trunkline::{Ending, Error};
use trunkline_tests::{Cluster, WAIT_TIMEOUT};

use super::{LARGE_BYTES, SHORT_TIMEOUT, open_pair, run_with_timeout, stop_service};
use crate::open_jobs::exchange_messages;

#[test]
fn disconnect_times_out_and_leaves_operations_pending() {
    let mut cluster = Cluster::start(2, &["transport=tcp"]);
    let (mut client, _server, peer) = open_pair(&cluster, 1);
    let request = client.irecv(peer, 0, vec![0u8]);
    stop_service(&mut cluster.nodes[1]);
    let (result, mut client) =
        run_with_timeout(move || (client.disconnect_timeout(peer, SHORT_TIMEOUT), client));
    assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");
    assert!(!client.test(&request));

    cluster.nodes[1].process.send_signal(Signal::CONT);
    assert!(matches!(client.wait(request).0, Err(Error::Gone(_))));
    client.disconnect_timeout(peer, SHORT_TIMEOUT).unwrap();
}

#[test]
fn close_waits_for_the_service_only_if_a_region_is_in_use() {
    let mut cluster = Cluster::start(2, &["transport=tcp"]);
    let (mut heap_client, mut server, _) = open_pair(&cluster, 1);
    let mut region_client = cluster.open_endpoint(1, "cache");
    let region = server.alloc::<u8>(LARGE_BYTES).unwrap();
    let window = server.expose_mut(region).unwrap();
    let (handle, ranges) = (window.handle(), [(0, 0, 8).into(), (8, 8, LARGE_BYTES - 8).into()]);
    exchange_messages(&mut heap_client, &mut server);
    let region = region_client.alloc::<u8>(LARGE_BYTES).unwrap();
    stop_service(&mut cluster.nodes[1]);

    let _region_request = region_client.iget(&handle, &ranges, region, None);
    let region_close = std::thread::spawn(move || region_client.close_timeout(SHORT_TIMEOUT));
    let _heap_requests = [
        heap_client.iget(&handle, &ranges, vec![0u8; LARGE_BYTES], None),
        heap_client.iput(&handle, &ranges, vec![0u8; LARGE_BYTES], None),
    ];
    let result = run_with_timeout(move || heap_client.close_timeout(SHORT_TIMEOUT));
    assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");
    std::thread::sleep(Duration::from_millis(300));
    assert!(!region_close.is_finished(), "an engine may still write to the region");

    cluster.nodes[1].process.send_signal(Signal::CONT);
    assert!(matches!(region_close.join().unwrap(), Err(Error::TimedOut)));
    assert_eq!(server.departure(WAIT_TIMEOUT).unwrap().ending, Ending::Died);
}
