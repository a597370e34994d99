//! The harness for tests across processes: real services, real ranks, and a timeout on every wait.
//!
//! A failed call panics with the process's output. Dropping a handle terminates its process.
//!
//! ```no_run
//! use trunkline_tests::{Cluster, find_program};
//!
//! let cluster = Cluster::start(2, &["transport=tcp"]);
//! let program = find_program("trunkline");
//! let ranks = cluster.launch_job("pair", &[1, 1], program, &["bench", "latency", "8"]);
//! assert!(ranks.expect_success().contains("latency"));
//! assert!(cluster.nodes[0].get_metric("trunkline_trunks", &[]) > 0.0);
//! ```

mod cluster;
mod freshness;
#[path = "../../cli/src/bench/method.rs"]
pub mod method;
pub mod mpi;
mod network;
mod node;
mod process;
pub mod procfs;
mod programs;
pub mod recovery;
mod traffic;
pub mod users;

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use cluster::{Cluster, Ranks};
pub use network::{Host, Network};
pub use node::Node;
pub use process::{Process, ProcessOutput, run_command};
pub use programs::{build_cli_command, find_program, find_tool, write_script};
pub use traffic::Traffic;
pub use trunkline_conformance::{fork, pattern};

/// The timeout of every wait. Only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Polls `condition`, and panics after [`WAIT_TIMEOUT`] with "timed out waiting until
/// `description`".
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    assert!(
        poll_until(WAIT_TIMEOUT, || condition().then_some(())).is_some(),
        "timed out waiting until {description}"
    );
}

/// Raises `RLIMIT_NOFILE` to its hard limit, for tests with many endpoints or services.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .expect("the soft limit may be raised to the hard limit");
}

/// Calls `attempt` until it returns a value, or until `timeout` has passed.
pub fn poll_until<T>(timeout: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            None if start.elapsed() < timeout => {}
            result => return result,
        }
        let delay = start.elapsed() / 8;
        std::thread::sleep(delay.clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}
