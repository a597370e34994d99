//! Resuming an endpoint on a restarted service: races, and services that reject or stall.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tonic::codegen::tokio_stream::wrappers::UnixListenerStream;
use trunkline::{Ending, Endpoint, Error, Source};
use trunkline_tests::{Cluster, Process, WAIT_TIMEOUT, find_program, wait_until};

use super::TCP;
use crate::open_jobs::exchange_messages;

fn make_progress_for(endpoint: &mut Endpoint, duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {
        endpoint.progress();
        sleep(Duration::from_millis(5));
    }
}

#[test]
fn endpoint_resumes_after_computing_through_an_outage() {
    let mut cluster = Cluster::start(2, &[TCP, "restart_timeout=1s"]);
    let [mut local, mut remote] = [0, 1].map(|node| cluster.open_endpoint(node, "job"));
    // The second outage starts a new timeout, however long after the first it is detected.
    for _ in 0..2 {
        cluster.nodes[0].stop(Signal::KILL);
        make_progress_for(&mut local, Duration::from_millis(30));
        cluster.nodes[0].restart();
        sleep(Duration::from_millis(2100));
    }
    exchange_messages(&mut local, &mut remote);
}

#[test]
fn refused_resume_is_retried() {
    let mut cluster = Cluster::start(2, &[TCP]);
    let [mut local, mut remote] = [0, 1].map(|node| cluster.open_endpoint(node, "job"));
    cluster.nodes[0].stop(Signal::KILL);
    std::fs::remove_file(&cluster.nodes[0].socket).unwrap();
    // A gRPC server with no services answers every call with an error status.
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener =
        runtime.block_on(async { tokio::net::UnixListener::bind(&cluster.nodes[0].socket) });
    let rejecting_server = tonic::transport::Server::builder().add_routes(Default::default());
    runtime.spawn(rejecting_server.serve_with_incoming(UnixListenerStream::new(listener.unwrap())));
    make_progress_for(&mut local, Duration::from_millis(300));
    drop(runtime);
    cluster.nodes[0].restart();
    exchange_messages(&mut local, &mut remote);
}

#[test]
fn poll_does_not_block_on_a_stopped_service() {
    let mut cluster = Cluster::start(2, &[TCP]);
    let [mut local, mut remote] = [0, 1].map(|node| cluster.open_endpoint(node, "job"));
    cluster.nodes[0].restart();
    cluster.nodes[0].process.send_signal(Signal::STOP);
    scope(|scope| {
        let poll_thread = scope.spawn(|| make_progress_for(&mut local, Duration::from_millis(200)));
        let start = Instant::now();
        // A call to the service would last its whole timeout, which is a minute.
        wait_until("the polls return", || {
            poll_thread.is_finished() || start.elapsed().as_secs() > 30
        });
        let has_returned = poll_thread.is_finished();
        cluster.nodes[0].process.send_signal(Signal::CONT);
        assert!(has_returned, "a poll is waiting for the service");
    });
    exchange_messages(&mut local, &mut remote);
}

#[test]
fn endpoint_past_restart_timeout_is_reported_as_lost() {
    let mut cluster = Cluster::start(2, &[TCP, "restart_timeout=200ms"]);
    let [mut failing_endpoint, local, remote] =
        [0, 0, 1].map(|node| cluster.open_endpoint(node, "job"));
    let waiting_threads = [local, remote].map(|mut endpoint| {
        let peer = endpoint.connect(&failing_endpoint.address()).unwrap();
        (endpoint.irecv(peer, 0, vec![0u8]), endpoint)
    });
    cluster.nodes[0].stop(Signal::KILL);
    let error = failing_endpoint.recv(Source::Any, 0, &mut [0u8]).unwrap_err();
    assert!(matches!(error, Error::ServiceLost(_)), "{error}");
    cluster.nodes[0].restart();
    // The remote endpoint waits first, so that no local endpoint has restored the segment.
    for (receive, mut endpoint) in waiting_threads.into_iter().rev() {
        assert!(endpoint.wait_timeout(&receive, WAIT_TIMEOUT), "the peer's loss was not reported");
        let error = endpoint.wait(receive).0.unwrap_err();
        assert!(
            matches!(&error, Error::Gone(departure) if departure.ending == Ending::Lost),
            "{error}"
        );
    }
}

#[test]
fn stale_doorbell_does_not_stall_other_endpoints() {
    let mut cluster = Cluster::start(2, &[TCP]);
    let [mut stale_endpoint, mut resumed_endpoint, mut remote] =
        [0, 0, 1].map(|node| cluster.open_endpoint(node, "job"));
    let peers = [&mut stale_endpoint, &mut resumed_endpoint]
        .map(|endpoint| endpoint.connect(&remote.address()).unwrap());
    cluster.nodes[0].restart();
    wait_until("one endpoint has resumed", || resumed_endpoint.publish("resumed").is_ok());
    sleep(Duration::from_millis(200));
    stale_endpoint.send(peers[0], 1, &[1u8]).unwrap();
    resumed_endpoint.send(peers[1], 2, &[2u8]).unwrap();
    let receive = remote.irecv(Source::Any, 2, vec![0u8]);
    assert!(remote.wait_timeout(&receive, WAIT_TIMEOUT), "the engine was not woken");
    assert_eq!(remote.wait(receive).1, [2]);
}

#[test]
fn attach_and_publish_wait_for_restart() {
    let mut cluster = Cluster::start(1, &[]);
    let mut running_endpoint = cluster.open_endpoint(0, "running");
    let socket = cluster.nodes[0].socket.clone();
    cluster.nodes[0].stop(Signal::TERM);
    scope(|scope| {
        scope.spawn(|| Endpoint::open_at(&socket, "new").unwrap());
        scope.spawn(|| running_endpoint.publish("name").unwrap());
        sleep(Duration::from_millis(100));
        cluster.nodes[0].restart();
    });
    assert_eq!(running_endpoint.resolve("", "name").unwrap(), running_endpoint.address());
}

#[test]
fn service_disconnect_raises_no_sigpipe() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("node.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    listener.set_nonblocking(true).unwrap();
    // A Rust program ignores the signal, but a tracer still sees it.
    let mut command = Command::new("strace");
    command
        .args(["-f", "-e", "trace=none"])
        .arg(find_program("ring"))
        .arg("word")
        .env("TRUNKLINE_SOCKET", &socket);
    let mut client = Process::start(&mut command);
    wait_until("the client has exited", || {
        if let Ok((mut connection, _)) = listener.accept() {
            sleep(Duration::from_millis(200));
            connection.shutdown(Shutdown::Read).unwrap();
            // An empty HTTP/2 SETTINGS frame, which the client must acknowledge.
            connection.write_all(b"\0\0\0\x04\0\0\0\0\0").ok();
            sleep(Duration::from_millis(200));
        }
        !client.is_running()
    });
    let stderr = client.wait().expect_failure();
    assert!(stderr.contains("ServiceLost") || stderr.contains("service is lost"), "{stderr}");
    assert!(!stderr.contains("SIGPIPE"), "{stderr}");
}

#[test]
fn forked_children_do_not_affect_joining_or_running_parent() {
    let mut cluster = Cluster::start(2, &[TCP]);
    let mut ranks = cluster.launch_job("job", &[1, 1], find_program("forked_join"), &[]);
    ranks.0.iter_mut().for_each(|rank| drop(rank.wait_for_output("attached", 1)));
    cluster.nodes[1].restart();
    ranks.expect_success();
}
