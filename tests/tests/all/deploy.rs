//! Validates each file under `deploy/` with the tool that consumes it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use trunkline_tests::{
    Cluster, Network, Process, build_cli_command, find_program, run_command, wait_until,
    write_script,
};

/// These need an adapter, so `tests/install/package` looks for them in the lab.
const RDMA_SERIES: &str = "trunkline_rdma_";

fn get_deploy_path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(file)
}

fn read_deploy_file(file: &str) -> String {
    fs::read_to_string(get_deploy_path(file)).unwrap()
}

#[test]
fn systemd_unit_and_drop_in_verify_without_warnings() {
    let directory = tempfile::tempdir().unwrap();
    let unit = directory.path().join("trunkline.service");
    let text =
        read_deploy_file("systemd/trunkline.service") + &read_deploy_file("slurm/reserve.conf");
    let program = find_program("trunkline");
    fs::write(&unit, text.replace("/usr/bin/trunkline", program.to_str().unwrap())).unwrap();
    let output =
        run_command(Command::new("systemd-analyze").args(["verify", "--man=no"]).arg(unit));
    assert!(!output.stderr.contains("trunkline"), "{}", output.stderr);
    output.expect_success();
}

#[test]
fn prometheus_configuration_is_valid_and_every_alert_is_tested() {
    let temporary_directory = tempfile::tempdir().unwrap();
    let directory = temporary_directory.path();
    for file in ["prometheus.yml", "alerts.yml", "alerts.test.yml"] {
        fs::write(directory.join(file), read_deploy_file(&format!("prometheus/{file}"))).unwrap();
    }
    fs::write(directory.join("trunkline.token"), "token").unwrap();
    for arguments in
        ["check config prometheus.yml", "check rules alerts.yml", "test rules alerts.test.yml"]
    {
        run_command(Command::new("promtool").current_dir(directory).args(arguments.split(' ')))
            .expect_success();
    }
    let (alerts, tests) =
        (read_deploy_file("prometheus/alerts.yml"), read_deploy_file("prometheus/alerts.test.yml"));
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname=\"{alert}\"")), "{alert} has no test");
    }
}

#[test]
fn prometheus_scrapes_every_series_of_panels_and_alerts() {
    let (network, mut cluster) = (Network::pair(), Cluster::start(0, &[]));
    for host in &network.hosts {
        cluster.add_node(
            &host.get_command_prefix(),
            &["peer_listen=[::]:7470", "metrics_listen=[::]:9470"],
        );
    }
    let [mut receiver, mut sender] = [0, 1].map(|node| cluster.open_endpoint(node, "job"));
    // More than an inbox holds and less than the send window, so the flow blocks but `send` does
    // not.
    let peer = sender.connect(&receiver.address()).unwrap();
    (0..28).for_each(|_| sender.send(peer, 0, &[0u8; 8192]).unwrap());

    let (monitor, directory) = (&network.hosts[0], cluster.directory());
    monitor.set_host_entries("10.7.0.1 node01\n10.7.0.2 node02");
    let alerts = read_deploy_file("prometheus/alerts.yml");
    fs::write(directory.join("alerts.yml"), &alerts).unwrap();
    fs::write(directory.join("trunkline.token"), cluster.nodes[0].get_metrics_token()).unwrap();
    fs::write(
        directory.join("p.yml"),
        read_deploy_file("prometheus/prometheus.yml").replace("15s", "1s"),
    )
    .unwrap();
    let mut command = monitor.build_command("prometheus");
    command.arg(format!("--config.file={}/p.yml", directory.display()));
    command.arg(format!("--storage.tsdb.path={}/data", directory.display()));
    let _prometheus = Process::start(command.arg("--web.listen-address=127.0.0.1:9090"));
    let run_query = |text: &str| {
        run_command(monitor.build_command("promtool").args([
            "query",
            "instant",
            "http://127.0.0.1:9090",
            text,
        ]))
    };
    wait_until("the other host has been scraped twice", || {
        let scrape_result =
            run_query(r#"count_over_time(trunkline_healthy{instance="node02:9470"}[1m]) > 1"#);
        scrape_result.stdout.contains("=>")
    });

    assert!(
        run_query(r#"trunkline_job_endpoints{instance="node02:9470",job_name="job"}"#)
            .stdout
            .contains("=>")
    );
    let fetch_script = "exec 3<>/dev/tcp/10.7.0.2/9470 && printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3 && cat <&3";
    let unauthenticated_output =
        run_command(monitor.build_command("bash").args(["-c", fetch_script])).expect_success();
    assert!(
        unauthenticated_output.contains("trunkline_healthy")
            && !unauthenticated_output.contains("job_name")
    );

    let dashboard: Value =
        serde_json::from_str(&read_deploy_file("grafana/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    for target in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let text = target["expr"].as_str().unwrap();
        // Two users' jobs can have one name.
        assert_eq!(text.contains("job_name"), text.contains("by (job_name, uid"), "{text}");
        let text = text.replace("$instance", "node02:9470").replace("$__rate_interval", "1m");
        wait_until(&format!("{text} has data"), || {
            run_query(&text).expect_success().contains("=>") || text.contains(RDMA_SERIES)
        });
    }
    let (scrape_result, manual) = (
        run_query(r#"{instance="node02:9470"}"#).expect_success(),
        read_deploy_file("../docs/metrics.md"),
    );
    let text = alerts + &dashboard.to_string();
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("trunkline_")).collect::<BTreeSet<_>>() {
        let is_listed = name.starts_with(RDMA_SERIES) && manual.contains(&format!("`{name}`"));
        assert!(is_listed || scrape_result.contains(&format!("{name}{{")), "there is no {name}");
    }
    for _ in 0..28 {
        receiver.recv(trunkline::Source::Any, 0, &mut [0u8; 8192]).unwrap();
    }
}

#[test]
fn daemonset_settings_are_valid() {
    let manifest = read_deploy_file("kubernetes/daemonset.yaml");
    let (_, config_text) = manifest.split_once("trunkline.toml: |\n").unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, config_text.split_once("---").unwrap().0).unwrap();
    assert!(
        run_command(build_cli_command(&["config"]).arg(file.path()))
            .expect_success()
            .contains("[::]:9470")
    );
}

#[test]
fn debian_package_has_its_files_and_default_settings() {
    let directory = tempfile::tempdir().unwrap();
    let mut build_command = Command::new(get_deploy_path("debian/build"));
    let package = run_command(
        build_command.arg(find_program("trunkline").parent().unwrap()).arg(directory.path()),
    );
    let mut unpack_command = Command::new("dpkg-deb");
    run_command(
        unpack_command
            .arg("--raw-extract")
            .arg(package.expect_success().trim())
            .arg(directory.path().join("root")),
    )
    .expect_success();
    let get_path = |path: &str| directory.path().join("root").join(path);
    for path in [
        "lib/systemd/system/trunkline.service",
        "usr/share/man/man1/trunkline-check.1.gz",
        "usr/share/man/man5/trunkline.toml.5.gz",
        "usr/share/bash-completion/completions/trunkline",
    ] {
        assert!(get_path(path).is_file(), "{path}");
    }
    assert!(fs::read_to_string(get_path("DEBIAN/control")).unwrap().contains("libibverbs1"));
    let build_packaged_command = || Command::new(get_path("usr/bin/trunkline"));
    let variables =
        run_command(build_packaged_command().arg("env").env("TRUNKLINE_SOCKET", get_path("none")))
            .expect_success();
    assert!(variables.contains("usr/lib/trunkline"), "{variables}");
    let mappings = run_command(build_packaged_command().args(["exec", "cat", "/proc/self/maps"]))
        .expect_success();
    assert!(mappings.contains("usr/lib/trunkline/libtrunkline_preload.so"), "{mappings}");
    fs::write(get_path("etc/trunkline/empty.toml"), "").unwrap();
    let [sample, empty_config] = ["trunkline", "empty"].map(|name| {
        run_command(
            build_packaged_command()
                .arg("config")
                .arg(get_path(&format!("etc/trunkline/{name}.toml"))),
        )
        .expect_success()
    });
    assert_eq!(sample, empty_config);
}

#[test]
fn health_check_changes_only_its_own_drain_state() {
    let mut cluster = Cluster::start(1, &[]);
    let directory = cluster.directory().to_owned();
    write_script(&directory.join("sinfo"), r#"echo "$REASON""#);
    write_script(&directory.join("scontrol"), r#"echo "$*""#);
    std::os::unix::fs::symlink(find_program("trunkline"), directory.join("trunkline")).unwrap();
    let run_health_check = |cluster: &Cluster, reason: &str| {
        let mut command = cluster.nodes[0].build_command(get_deploy_path("slurm/health-check"));
        command.env("PATH", format!("{}:/usr/bin:/bin", directory.display()));
        run_command(command.env("REASON", reason).env("SLURMD_NODENAME", "n1")).expect_success()
    };
    assert_eq!(run_health_check(&cluster, "none") + &run_health_check(&cluster, "a bad disk"), "");
    assert_eq!(
        run_health_check(&cluster, "trunkline: earlier"),
        "update NodeName=n1 State=RESUME\n"
    );
    cluster.nodes[0].stop(Signal::TERM);
    let drained_output = run_health_check(&cluster, "none");
    assert!(
        drained_output.contains("DRAIN Reason=trunkline: no service is running"),
        "{drained_output}"
    );
    assert_eq!(run_health_check(&cluster, "a bad disk"), "");
}
