//! Services that share a key, and jobs whose ranks are the test's own children.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use trunkline::Endpoint;
use trunkline::launcher::Placement;

use crate::{Node, Process, build_cli_command, run_command};

pub struct Cluster {
    pub nodes: Vec<Node>,
    directory: TempDir,
}

/// A job's processes, by rank.
pub struct Ranks(pub Vec<Process>);

impl Cluster {
    /// Starts `count` services on loopback, each with `settings` as `KEY=VALUE`.
    pub fn start(count: usize, settings: &[&str]) -> Self {
        let directory = tempfile::tempdir().expect("cannot create a temporary directory");
        run_command(build_cli_command(&["keygen"]).arg(directory.path().join("cluster.key")))
            .expect_success();
        let mut cluster = Self { nodes: Vec::new(), directory };
        (0..count).for_each(|_| cluster.add_node(&[], settings));
        cluster
    }

    /// Starts another service, as [`Node::start_with_prefix`] does.
    pub fn add_node(&mut self, prefix: &[&str], settings: &[&str]) {
        let socket = self.directory().join(format!("node{}.sock", self.nodes.len()));
        self.nodes.push(Node::start_with_prefix(prefix, &socket, settings));
    }

    /// The temporary directory that holds `cluster.key`, the sockets and a test's own files.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// The peer port of node 0, which is the root of its jobs.
    #[track_caller]
    pub fn get_root_address(&self) -> SocketAddr {
        self.nodes[0].peer_address.expect("a cluster has a key")
    }

    /// An endpoint of this process, in an open job on `node`.
    #[track_caller]
    pub fn open_endpoint(&self, node: usize, job: &str) -> Endpoint {
        Endpoint::open_at(&self.nodes[node].socket, job).expect("cannot attach to the service")
    }

    /// The placement of a rank that runs in this process.
    pub fn build_placement(&self, job: &str, rank: u32, size: u32) -> Placement {
        Placement {
            job: job.into(),
            rank,
            size,
            root: self.get_root_address().to_string(),
            preconnect: false,
        }
    }

    /// The command for one rank on `node`, in a process of its own.
    pub fn build_rank_command(
        &self,
        node: usize,
        job: &str,
        (rank, size): (usize, usize),
        program: impl AsRef<OsStr>,
    ) -> Command {
        let mut command = self.nodes[node].build_command(program);
        command
            .env("TRUNKLINE_JOB", job)
            .env("TRUNKLINE_ROOT", self.get_root_address().to_string());
        command.env("TRUNKLINE_RANK", rank.to_string()).env("TRUNKLINE_SIZE", size.to_string());
        command
    }

    /// Starts a job with a block of `ranks_per_node[n]` ranks on node `n`.
    pub fn launch_job(
        &self,
        job: &str,
        ranks_per_node: &[usize],
        program: impl AsRef<OsStr>,
        arguments: &[&str],
    ) -> Ranks {
        let size = ranks_per_node.iter().sum();
        let nodes = ranks_per_node.iter().enumerate().flat_map(|(node, count)| vec![node; *count]);
        let start = |(rank, node)| {
            Process::start(
                self.build_rank_command(node, job, (rank, size), &program).args(arguments),
            )
        };
        Ranks(nodes.enumerate().map(start).collect())
    }
}

impl Ranks {
    /// Closes every rank's input, and returns their output in rank order if all succeed.
    #[track_caller]
    pub fn expect_success(mut self) -> String {
        self.0.iter_mut().for_each(Process::close_stdin);
        let mut output = String::new();
        for rank in self.0 {
            output += &rank.wait().expect_success();
        }
        output
    }
}
