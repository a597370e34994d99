//! The service process: start, stop, reload, drain and resource limits.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use rustix::process::Signal;
use trunkline::{Endpoint, Error, Job, Source};
use trunkline_server::{Config, Service};
use trunkline_tests::{
    Cluster, Node, Process, WAIT_TIMEOUT, build_cli_command, find_program, procfs, run_command,
    wait_until,
};

fn count_descriptors(node: &Node) -> usize {
    procfs::list_descriptors(node.process.id()).len()
}

fn expect_attach_refusal(node: &Node, job: &str) -> String {
    match Endpoint::open_at(&node.socket, job) {
        Err(Error::Refused(text)) => text,
        other => panic!("expected Error::Refused, got {other:?}"),
    }
}

#[test]
fn service_replaces_only_a_stale_socket_and_cleans_up() {
    let directory = tempfile::tempdir().unwrap();
    let mut node = Node::start(&directory.path().join("t.sock"), &[]);
    assert_eq!(node.peer_address, None, "the peer port opens only with a key");
    let mut second = build_cli_command(&["serve", "--config", "/dev/null", "--socket"]);
    assert!(
        run_command(second.arg(&node.socket))
            .expect_failure()
            .contains("another service is running")
    );
    Job::alone(&node.socket).unwrap().close().unwrap();
    wait_until("the job has ended", || node.get_status()["job_count"] == 0);
    node.restart();
    Job::alone(&node.socket).unwrap().close().unwrap();
    node.stop(Signal::TERM);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    assert!(
        run_command(&mut node.build_cli_command(&["status"]))
            .expect_failure()
            .contains("no service is running")
    );
    assert!(matches!(Job::alone(&node.socket), Err(Error::NotRunning(_))));
}

#[test]
fn regular_file_at_socket_path_is_preserved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut serve_command = build_cli_command(&["serve", "--config", "/dev/null", "--socket"]);
    assert!(run_command(serve_command.arg(file.path())).expect_failure().contains("not a socket"));
    assert!(file.path().is_file());
}

#[test]
fn systemd_is_notified_and_sighup_reloads_quotas() {
    let directory = tempfile::tempdir().unwrap();
    let [file, socket, notify_socket] =
        ["t.toml", "t.sock", "notify"].map(|name| directory.path().join(name));
    let write_config = |extra_settings: &str| {
        let base_settings = "socket = 't.sock'\nmetrics_listen = 'off'\nlog_format = 'json'\n";
        std::fs::write(&file, format!("{base_settings}{extra_settings}")).unwrap();
    };
    write_config("max_jobs_per_user = 1\nlog_level = 'warn'");
    let systemd = UnixDatagram::bind(&notify_socket).unwrap();
    systemd.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let mut serve_command = build_cli_command(&["serve", "--config"]);
    serve_command.arg(&file).env("NOTIFY_SOCKET", &notify_socket).env("WATCHDOG_USEC", "300000");
    let mut service = Process::start(&mut serve_command);
    for expected in ["READY=1\n", "WATCHDOG=1\n"] {
        let mut message = [0; 64];
        let len = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..len], expected.as_bytes());
    }
    systemd.shutdown(std::net::Shutdown::Read).unwrap();

    let first = Endpoint::open_at(&socket, "first").unwrap();
    assert!(Endpoint::open_at(&socket, "second").is_err());
    write_config("max_jobs_per_user = 'many'");
    service.send_signal(Signal::HUP);
    wait_until("the invalid setting is logged", || service.stderr().contains("t.toml:4"));
    write_config("max_jobs_per_user = 2\nengines = 2");
    service.send_signal(Signal::HUP);
    wait_until("the reload is logged", || service.stderr().contains("reloaded"));
    assert!(service.stderr().contains("only with a restart: engines"));
    Endpoint::open_at(&socket, "second\n\"").unwrap().close().unwrap();
    wait_until("the job's summary is logged", || service.stderr().contains("a job has ended"));
    first.close().unwrap();
    service.send_signal(Signal::KILL);
    let log = service.wait().expect_failure();
    let lines = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    assert_eq!(lines.filter(|line| line["job"] == "second\n\"").count(), 1);
}

#[test]
fn drain_rejects_new_jobs_and_waits_for_running_ones() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let old_endpoint = Endpoint::open_at(&node.socket, "old").unwrap();
    let mut drain = Process::start(&mut node.build_cli_command(&["drain", "--ignore-slurm"]));
    wait_until("the node drains", || node.get_status()["draining"] == true);
    assert!(expect_attach_refusal(node, "new").contains("is draining"));
    Endpoint::open_at(&node.socket, "old").unwrap().close().unwrap();
    assert!(drain.is_running());
    old_endpoint.close().unwrap();
    drain.wait().expect_success();
    run_command(&mut node.build_cli_command(&["drain", "--cancel"])).expect_success();
    Endpoint::open_at(&node.socket, "new").unwrap();
}

#[test]
fn descriptor_limit_rejects_only_new_clients() {
    let mut cluster = Cluster::start(0, &[]);
    cluster.add_node(&["prlimit", "--nofile=40:200"], &[]);
    let node = &cluster.nodes[0];
    let open_endpoint = || Endpoint::open_at(&node.socket, "many").ok();
    let mut endpoints: Vec<_> = std::iter::from_fn(open_endpoint).take(200).collect();
    assert!(endpoints.len() > 20, "the soft limit was not raised");
    assert!(expect_attach_refusal(node, "many").contains("limit of 200 open descriptors"));
    assert_eq!(node.get_status()["endpoint_count"], endpoints.len());
    endpoints.truncate(10);
    wait_until("an attach succeeds again", || open_endpoint().is_some());
}

#[test]
fn request_rate_limit_error_names_the_setting() {
    let cluster = Cluster::start(1, &["max_requests_per_second=1"]);
    let mut attempts = (0..100).map(|_| Endpoint::open_at(&cluster.nodes[0].socket, "flood"));
    let refusal = attempts.find_map(Result::err).unwrap().to_string();
    assert!(refusal.contains("max_requests_per_second"), "{refusal}");
}

#[test]
fn dropping_an_embedded_service_closes_its_sessions() {
    let directory = tempfile::tempdir().unwrap();
    let mut config = Config::private(&directory);
    config.restart_timeout = Duration::from_millis(100);
    let service = Service::start(config).unwrap();
    let mut endpoint = Endpoint::open_at(service.socket(), "job").unwrap();
    let receive = endpoint.irecv(Source::Any, 0, vec![0u8]);
    drop(service);
    assert!(endpoint.wait_timeout(&receive, WAIT_TIMEOUT));
    assert!(matches!(endpoint.wait(receive).0, Err(Error::ServiceLost(_))));
}

#[test]
fn two_thousand_attaches_leak_no_resources() {
    attach_and_close(2_000);
}

#[test]
#[ignore = "it is slow; `make test-long` runs it"]
fn ten_thousand_attaches_leak_no_resources() {
    attach_and_close(10_000);
}

fn attach_and_close(count: usize) {
    let cluster = Cluster::start(1, &["log_level=warn"]);
    let node = &cluster.nodes[0];
    let mut persistent_endpoint = Endpoint::open_at(&node.socket, "persistent").unwrap();
    let mut run_attach_cycles = |rounds: std::ops::Range<usize>| {
        for round in rounds {
            let job =
                if round % 4 == 0 { format!("transient {round}") } else { "persistent".into() };
            let transient_endpoint = Endpoint::open_at(&node.socket, &job).unwrap();
            let address = transient_endpoint.address();
            transient_endpoint.close().unwrap();
            // Two failing connections: to a closed endpoint, and to the peer port without a
            // handshake.
            let peer = persistent_endpoint.connect(&address).unwrap();
            persistent_endpoint.recv(peer, 0, &mut [0u8]).unwrap_err();
            persistent_endpoint.forget(peer).unwrap();
            drop(std::net::TcpStream::connect(cluster.get_root_address()).unwrap());
        }
        wait_until("one endpoint is left", || {
            let status = node.get_status();
            status["job_count"] == 1 && status["endpoint_count"] == 1
        });
        let heap_kib = procfs::read_memory_bytes(node.process.id(), "status", "RssAnon:") >> 10;
        (heap_kib, node.scrape_metrics().lines().count(), count_descriptors(node))
    };
    let (heap_kib, series_count, descriptor_count) = run_attach_cycles(0..500);
    let (later_heap_kib, later_series_count, _) = run_attach_cycles(500..count);
    assert!(later_heap_kib < heap_kib + 1024, "{heap_kib} KiB grew to {later_heap_kib}");
    assert_eq!(later_series_count, series_count);
    wait_until("the descriptors are closed", || count_descriptors(node) <= descriptor_count);
}

#[test]
fn region_quotas_apply_per_job_and_user_across_restart() {
    let mut cluster =
        Cluster::start(1, &["max_regions_per_job=50MiB", "max_regions_per_user=70MiB"]);
    let node = &mut cluster.nodes[0];
    let [mut first, mut second, mut other] =
        ["job", "job", "other"].map(|job| Endpoint::open_at(&node.socket, job).unwrap());
    let assert_alloc_refused = |endpoint: &mut Endpoint, mebibytes: usize, expected_text: &str| {
        let refusal = endpoint.alloc::<u8>(mebibytes << 20).expect_err("a refusal").to_string();
        assert!(refusal.contains(expected_text), "{refusal}");
    };
    let large_buffer = first.alloc::<u8>(40 << 20).unwrap();
    for _ in 0..2 {
        assert_alloc_refused(
            &mut second,
            12,
            "52.0 MiB of regions on this node, and max_regions_per_job is 50.0",
        );
        assert_alloc_refused(&mut other, 32, "max_regions_per_user is 70.0 MiB");
        node.restart();
    }
    // A cached region is released to fit the quota, and a freed one no longer counts against it.
    drop(second.alloc::<u8>(8 << 20).unwrap());
    let _retained_buffer = second.alloc::<u8>(10 << 20).unwrap();
    drop(large_buffer);
    other.alloc::<u8>(48 << 20).unwrap();
}

#[test]
fn service_runs_on_tcp_without_libibverbs() {
    let mut cluster = Cluster::start(0, &[]);
    std::fs::write(cluster.directory().join("libibverbs.so.1"), "").unwrap();
    let variable = format!("LD_LIBRARY_PATH={}", cluster.directory().display());
    (0..2).for_each(|_| cluster.add_node(&["env", &variable], &[]));
    cluster.launch_job("pair", &[1, 1], find_program("conformance"), &["atomics"]).expect_success();
    let reason = cluster.nodes[0].get_status()["no_rdma_reason"].to_string();
    assert!(reason.contains("libibverbs cannot be loaded"), "{reason}");
}
