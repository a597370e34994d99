//! `status`, `check` and `evict` through the services, and the setting `private_services`.

use std::os::unix::process::CommandExt;

use rustix::process::Signal;
use serde_json::Value;
use trunkline::{Endpoint, Error, Job, Source};
use trunkline_proto::grpc::node_call::Request;
use trunkline_proto::grpc::{CallNodesRequest, NodeCall, StatusRequest};
use trunkline_tests::users::{OTHER_UID, OWNER_UID, allow_all_users, rerun_as_root, run_as_user};
use trunkline_tests::{
    Cluster, Host, Node, ProcessOutput, Traffic, find_program, run_command, wait_until,
    write_script,
};

use super::{ALL_HOSTS, find_row, run_cli, start_hosts, wait_for_output};

/// Runs a copy of the command, because another user may have no access to the build directory.
fn run_cli_as_user(cluster: &Cluster, node: &Node, uid: u32, arguments: &[&str]) -> ProcessOutput {
    let program = cluster.directory().join("trunkline");
    if !program.exists() {
        let mut copy = std::process::Command::new("install");
        run_command(copy.arg(find_program("trunkline")).arg(&program)).expect_success();
    }
    run_command(node.build_command(program).uid(uid).current_dir("/").args(arguments))
}

#[test]
fn cluster_status_names_terminated_suspended_and_unreachable_nodes() {
    let (network, mut cluster) = start_hosts(&[]);
    let [_endpoint, beta_endpoint] = [0, 1].map(|node| cluster.open_endpoint(node, "store"));
    let arguments = ["status", "--hosts", ALL_HOSTS];
    let text =
        wait_for_output(&cluster.nodes[2], &arguments, |text| text.ends_with("All answered.\n"));
    assert_eq!(find_row(&text, "beta")[1], "up", "{text}");
    let row = find_row(&text, "store");
    assert_eq!([row[2], row[6]], ["2 endpoints", "alpha, beta"], "{text}");

    drop(beta_endpoint);
    cluster.nodes[1].stop(Signal::TERM);
    cluster.nodes[2].process.send_signal(Signal::STOP);
    network.hosts[0]
        .set_host_entries("10.7.0.1 alpha\n10.7.0.2 beta\n10.7.0.3 gamma\n10.7.0.9 delta");
    let text = run_cli(&cluster.nodes[0], &["status", "--hosts", "alpha,beta,gamma,delta"]);
    assert!(text.ends_with("Nodes: 4. No answer from 3: beta, gamma, delta.\n"), "{text}");
    assert!(find_row(&text, "gamma").concat().contains("no answer within 1s"), "{text}");
    let text =
        run_cli(&cluster.nodes[0], &["status", "--json", "--hosts", "alpha,beta", "--timeout=20s"]);
    let nodes = &serde_json::from_str::<Value>(&text).unwrap()["nodes"];
    assert!(
        nodes[0]["status"]["job_count"] == 1
            && nodes[1]["error"].as_str().unwrap().contains("refused")
    );
}

#[test]
fn users_see_only_their_own_jobs_and_change_nothing_on_other_nodes() {
    if rerun_as_root() {
        return;
    }
    let (_network, cluster) = start_hosts(&[]);
    allow_all_users(&cluster);
    let jobs = [(OWNER_UID, "confidential"), (OWNER_UID, "solver"), (OTHER_UID, "solver")];
    let _endpoints = jobs.map(|(uid, job)| run_as_user(uid, || cluster.open_endpoint(1, job)));
    let run_as_other = |arguments: &[&str]| {
        let arguments = [arguments, &["--hosts", ALL_HOSTS, "--timeout=20s"]].concat();
        run_cli_as_user(&cluster, &cluster.nodes[0], OTHER_UID, &arguments)
    };
    for arguments in [
        &["status", "--json"][..],
        &["status", "--json", "--job=solver"],
        &["top", "--interval=100ms"],
    ] {
        let text = run_as_other(arguments).expect_success();
        assert!(
            text.contains("solver")
                && !text.contains("confidential")
                && !text.contains("\"uid\": 1001"),
            "{text}"
        );
    }
    assert!(
        run_as_other(&["status", "--job=confidential"])
            .expect_failure()
            .contains("you have no job")
    );
    assert!(run_as_other(&["evict", "solver"]).expect_failure().contains("only root"));
    let check = run_as_other(&["check"]);
    assert!(check.stderr.contains("Only root measures links"), "{check:?}");
    assert_eq!(
        find_row(check.expect_success().split("STATE").nth(1).unwrap(), "beta")[1..],
        ["gamma", "-", "-", "-", "ok"]
    );

    let run_as_root = |arguments: &[&str]| {
        run_command(
            cluster.nodes[0].build_cli_command(arguments).args(["--hosts=beta", "--timeout=20s"]),
        )
    };
    assert_eq!(run_as_root(&["status"]).expect_success().matches("1 endpoints").count(), 3);
    assert!(run_as_root(&["evict", "solver"]).expect_failure().contains("choose one with --user"));
    run_as_root(&["evict", "solver", "--user=1001"]).expect_success();
    wait_until("only that user's job has ended", || {
        let status = cluster.nodes[1].get_status();
        status["job_count"] == 2 && status["jobs"][1]["uid"] == OTHER_UID
    });
}

#[test]
fn evicted_job_fails_with_the_reason_and_other_jobs_continue() {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let mut other_job = Traffic::start(&cluster, "other", &[1, 1]);
    let mut endpoint = cluster.open_endpoint(1, "runaway");
    run_cli(&cluster.nodes[1], &["evict", "runaway"]);
    let errors = [
        endpoint.recv(Source::Any, 0, &mut [0u8]).unwrap_err(),
        Endpoint::open_at(&cluster.nodes[1].socket, "runaway").unwrap_err(),
    ];
    for error in errors.map(|error| error.to_string()) {
        assert!(error.contains("an administrator has evicted job \"runaway\""), "{error}");
    }
    other_job.wait_for_progress(&cluster.nodes[1]);
    other_job.finish();
}

#[test]
fn eviction_is_refused_by_another_node_at_the_same_address() {
    let (_network, mut cluster) = start_hosts(&[]);
    // Alpha has no route to the first address, and has the second itself.
    cluster.nodes[1].settings.push("advertise_addresses=10.9.0.2,10.7.0.1".into());
    cluster.nodes[1].restart();
    let _endpoints = [0, 1].map(|node| cluster.open_endpoint(node, "solver"));
    let arguments = ["evict", "solver", "--hosts=beta", "--timeout=20s"];
    let error = run_command(&mut cluster.nodes[0].build_cli_command(&arguments)).expect_failure();
    assert!(error.contains("cannot evict solver from beta: "), "{error}");
    assert!(error.contains("10.9.0.2") && error.contains("reached alpha"), "{error}");
    cluster.open_endpoint(0, "solver");
}

#[test]
fn cycle_of_blocked_ranks_is_a_deadlock() {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let ranks = [0, 1].map(|rank| {
        Job::start_joining(
            &cluster.nodes[rank].socket,
            &cluster.build_placement("pair", rank as u32, 2),
        )
        .unwrap()
    });
    let threads = ranks.map(|rank| {
        let mut job = rank.wait().unwrap();
        std::thread::spawn(move || job.recv(1 - job.rank(), 0, &mut [0u8]).unwrap_err())
    });
    wait_for_output(&cluster.nodes[0], &["status", "--job=pair"], |text| {
        text.ends_with("Conclusion: deadlock: rank 0 waits for rank 1, which waits for rank 0.\n")
    });
    run_cli(&cluster.nodes[0], &["evict", "pair"]);
    for thread in threads {
        let error = thread.join().unwrap();
        assert!(matches!(error, Error::ServiceLost(_) | Error::Gone(_)), "{error}");
    }
}

#[test]
fn gets_within_a_node_are_counted() {
    let cluster = Cluster::start(1, &[]);
    let [mut owner, mut reader] = [0, 0].map(|node| cluster.open_endpoint(node, "store"));
    let region = owner.alloc::<u8>(4096).unwrap();
    let window = owner.expose(region).unwrap();
    reader.get(&window.handle(), 0, &mut [0u8; 4096]).unwrap();
    let labels = [("job_name", "store"), ("direction", "local")];
    assert_eq!(cluster.nodes[0].get_metric("trunkline_job_traffic_bytes_total", &labels), 4096.0);
}

#[test]
fn check_measures_links_with_no_login_and_finds_a_firewalled_peer_port() {
    let (network, cluster) = start_hosts(&[]);
    let run_check = |node: usize, options: &[&str]| {
        let mut command =
            cluster.nodes[node].build_cli_command(&["check", "--all-pairs", "--hosts", ALL_HOSTS]);
        run_command(command.args(options).env("PATH", "/usr/bin:/bin"))
    };
    let report = run_check(0, &[]).expect_success();
    assert_eq!(
        report.lines().filter(|line| line.contains(" tcp ") && line.contains("B/s")).count(),
        3,
        "{report}"
    );

    // Its trunks stay up, and it could still open new ones.
    network.hosts[2].add_filter("firewall", "tcp dport 7470 tcp flags syn");
    let mut script = "case $1 in\n".to_owned();
    for (host, node) in network.hosts.iter().zip(&cluster.nodes) {
        let (prefix, socket) = (host.get_command_prefix().join(" "), node.socket.display());
        script += &format!(
            "{}) shift; TRUNKLINE_SOCKET='{socket}' exec {prefix} sh -c \"$*\";;\n",
            host.name
        );
    }
    let rsh = cluster.directory().join("rsh");
    write_script(&rsh, &(script + "esac"));
    let (from_outside, from_within, with_login) = std::thread::scope(|scope| {
        let threads = [0, 2].map(|node| scope.spawn(move || run_check(node, &[])));
        let with_login = run_check(0, &["--rsh", rsh.to_str().unwrap()]);
        let [from_outside, from_within] = threads.map(|thread| thread.join().unwrap());
        (from_outside, from_within, with_login)
    });
    for (output, finding) in [
        (from_outside, "error: gamma: 10.7.0.3:7470: "),
        (from_within, "error: beta, alpha: cannot connect to the peer port of gamma"),
        (with_login, "error: beta, alpha: cannot connect to the peer port of gamma"),
    ] {
        let is_found = output.stdout.contains(finding) && output.stdout.contains("firewall");
        assert!(is_found && output.status.code() == Some(1), "{}", output.stdout);
    }
}

#[test]
fn private_services_can_be_forbidden() {
    let host = Host::create_isolated_network();
    host.run_shell("mount -t tmpfs tmpfs /etc && mkdir /etc/trunkline");
    let run_on_host = |arguments: &[&str]| {
        run_command(
            host.build_command(find_program("trunkline"))
                .args(arguments)
                .env_remove("XDG_RUNTIME_DIR"),
        )
    };
    run_on_host(&["run", "true"]).expect_success();
    host.run_shell("echo 'private_services = false' >/etc/trunkline/trunkline.toml");
    let serve = ["serve", "--until-stdin-closes"];
    for arguments in [
        &["run", "true"][..],
        &[&serve[..], &["--config=/dev/null", "--socket=/run/own.sock"]].concat(),
    ] {
        let error = run_on_host(arguments).expect_failure();
        assert!(error.contains("sets private_services = false"), "{error}");
    }
    run_on_host(&serve).expect_success();
}

#[test]
fn one_request_cannot_multiply_the_status_of_a_node() {
    let cluster = Cluster::start(1, &[]);
    let call_nodes = |is_summary| {
        let status = Request::Status(StatusRequest { is_summary, ..StatusRequest::default() });
        let request = CallNodesRequest {
            hosts: vec![String::new(); 16],
            call: Some(NodeCall { request: Some(status) }),
            timeout_ms: 20_000,
        };
        cluster.nodes[0].call_grpc(async move |mut node| node.call_nodes(request).await)
    };
    assert!(call_nodes(false).unwrap_err().message().contains("must set is_summary"));
    // There are more calls than permits, so each must release its own.
    for _ in 0..8 {
        let results = call_nodes(true).unwrap().results;
        assert_eq!(results.iter().filter(|result| result.status.is_some()).count(), 4);
    }
}
