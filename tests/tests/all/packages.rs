//! The packages' files, and the checks that precede an upgrade. `make test-install` runs the
//! packages under systemd.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use trunkline_tests::{Cluster, build_cli_command, find_program, find_tool, run_command};

const GRPC_CLIENT: &str = "
import os, grpc
from trunkline.v1 import node_pb2, node_pb2_grpc
for scheme in ['unix:', 'unix://']:
    node = node_pb2_grpc.NodeStub(grpc.insecure_channel(scheme + os.environ['TRUNKLINE_SOCKET']))
    for _ in range(2):
        print(node.Status(node_pb2.StatusRequest()).node)
";

#[test]
fn rpm_installs_files_that_run_a_job_and_a_grpc_client() {
    let cluster = Cluster::start(1, &[]);
    let root = cluster.directory().join("root");
    let mut build = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/rpm/build"));
    build.arg(find_program("trunkline").parent().unwrap()).arg(cluster.directory());
    let package = run_command(&mut build).expect_success();
    let query = |option| {
        run_command(Command::new("rpm").args(["-qp", option, package.trim()])).expect_success()
    };
    assert!(
        query("--requires").contains("libc.so.6") && query("--recommends").contains("libibverbs")
    );
    assert_eq!(query("--configfiles"), "/etc/trunkline/trunkline.toml\n");
    // The scratch root has no libraries for the dependencies, and no shell for the scripts.
    let mut install = Command::new("unshare");
    install.args(["--map-root-user", "rpm", "-i", "--nodeps", "--noscripts", "--root"]);
    run_command(install.arg(&root).arg(package.trim())).expect_success();

    let trunkline = root.join("usr/bin/trunkline");
    let mut job = Command::new(&trunkline);
    job.args(["run", "--nodes", "2"]).arg(find_program("all_pairs"));
    assert!(run_command(&mut job).expect_success().contains("2 ranks checked"));
    let mappings = run_command(Command::new(&trunkline).args(["exec", "cat", "/proc/self/maps"]));
    assert!(mappings.expect_success().contains("root/usr/lib/trunkline/libtrunkline_preload.so"));

    let build_python = || {
        let mut command = cluster.nodes[0].build_command(find_tool("grpcio", "bin/python"));
        command.current_dir(root.join("usr/share/trunkline/proto"));
        command
    };
    let protoc_arguments = "-m grpc_tools.protoc -I. --python_out=. --grpc_python_out=.".split(' ');
    let files = fs::read_dir(root.join("usr/share/trunkline/proto/trunkline/v1")).unwrap();
    let files = files.map(|file| Path::new("trunkline/v1").join(file.unwrap().file_name()));
    run_command(build_python().args(protoc_arguments).args(files)).expect_success();
    let node_id = cluster.nodes[0].get_status()["node"].as_str().unwrap().to_owned();
    let output = run_command(build_python().args(["-c", GRPC_CLIENT])).expect_success();
    assert_eq!(output, format!("{node_id}\n").repeat(4));
}

#[test]
fn unusable_key_or_settings_are_refused_beside_the_running_service() {
    let cluster = Cluster::start(1, &[]);
    let (node, key_file) = (&cluster.nodes[0], cluster.directory().join("cluster.key"));
    let config_file = cluster.directory().join("trunkline.toml");
    let check_start = |text: &str| {
        fs::write(&config_file, text).unwrap();
        run_command(node.build_cli_command(&["serve", "--check", "--config"]).arg(&config_file))
    };
    check_start(&format!("peer_listen = '{}'", cluster.get_root_address())).expect_success();
    for (text, expected_error) in [
        ("no_such_setting = 1", "no_such_setting"),
        ("interfaces = ['no-such-name']", "leave none of this node's addresses"),
        ("peer_listen = '192.0.2.1:7470'", "peer_listen"),
        ("engine_cpus = [1023]", "CPU 1023"),
        ("key_file = 'other.key'", "the running service has a cluster key"),
    ] {
        let error = check_start(text).expect_failure();
        assert!(error.contains(expected_error), "{error}");
    }

    let key_text = fs::read_to_string(&key_file).unwrap();
    for (text, mode, expected_error) in
        [(&key_text[..40], 0o600, "64 hexadecimal digits"), (&key_text, 0o644, "chmod 600")]
    {
        fs::write(&key_file, text).unwrap();
        fs::set_permissions(&key_file, Permissions::from_mode(mode)).unwrap();
        for output in
            [check_start(""), run_command(build_cli_command(&["config"]).arg(&config_file))]
        {
            let error = output.expect_failure();
            assert!(error.contains(expected_error), "{error}");
        }
    }
    assert_eq!(node.get_status()["healthy"], true);
}
