//! The errors of a client that cannot use the service.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use trunkline::{Endpoint, Error};
use trunkline_tests::{Cluster, find_program, run_command};

#[test]
fn missing_service_and_denied_permission_have_distinct_errors() {
    let mut cluster = Cluster::start(1, &[]);
    let (missing_socket, node) = (cluster.directory().join("absent"), &mut cluster.nodes[0]);
    assert!(
        matches!(Endpoint::open_at(&missing_socket, "job"), Err(Error::NotRunning(path)) if path == missing_socket)
    );

    fs::set_permissions(&node.socket, Permissions::from_mode(0o000)).unwrap();
    // In a user namespace of its own, even root is bound by the socket's mode.
    let mut client = node.build_command("unshare");
    client.arg("--user").arg(find_program("trunkline")).args(["bench", "idle"]);
    let stderr = run_command(&mut client).expect_failure();
    assert!(stderr.contains("no permission to use the Trunkline service at"), "{stderr}");

    fs::set_permissions(&node.socket, Permissions::from_mode(0o666)).unwrap();
    node.stop(rustix::process::Signal::KILL);
    assert!(matches!(Endpoint::open_at(&node.socket, "job"), Err(Error::NotRunning(_))));
}
