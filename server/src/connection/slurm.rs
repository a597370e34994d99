//! [`SlurmNodes`] owns the addresses that Slurm has given for node names that do not resolve.
//!
//! The service asks, and not each rank, so that a launch costs slurmctld one request for each node.

use std::io;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use trunkline_proto::limits::MAX_NODES;

use crate::limits::BlockingCalls;

/// A cloud node gets a new address each time that Slurm powers it up.
const REFRESH_PERIOD: Duration = Duration::from_secs(60);
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct SlurmNodes {
    /// By `NodeName`: its `NodeAddr`, and when Slurm was last asked for that.
    addresses: DashMap<String, (String, Instant)>,
}

impl SlurmNodes {
    pub(super) fn contains(&self, name: &str) -> bool {
        self.addresses.contains_key(name)
    }

    /// The `NodeAddr` of `name`. While slurmctld is down it is the last one, so jobs keep running.
    pub(super) async fn get_address(
        &self,
        blocking_calls: &BlockingCalls,
        uid: u32,
        name: &str,
    ) -> Option<String> {
        let mut previous_address = None;
        if let Some(mut entry) = self.addresses.get_mut(name) {
            let (address, query_time) = &mut *entry;
            if query_time.elapsed() < REFRESH_PERIOD {
                return Some(address.clone());
            }
            (previous_address, *query_time) = (Some(address.clone()), Instant::now());
        }
        let owned_name = name.to_owned();
        let query = blocking_calls.run_lookup(uid, name, move || query_node_address(&owned_name));
        let Ok(Ok(address)) = tokio::time::timeout(QUERY_TIMEOUT, query).await else {
            return previous_address;
        };
        if self.addresses.len() >= MAX_NODES as usize {
            self.addresses.clear();
        }
        self.addresses.insert(name.into(), (address.clone(), Instant::now()));
        Some(address)
    }
}

fn query_node_address(name: &str) -> io::Result<String> {
    // A user chooses the name, which scontrol must not parse as an option or a node list.
    let is_name_character = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.starts_with('-') || !name.chars().all(is_name_character) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut command = Command::new("scontrol");
    command.args(["show", "node", name]).env_remove("NOTIFY_SOCKET").stdin(Stdio::null());
    let output = String::from_utf8_lossy(&command.output()?.stdout).into_owned();
    let address = output.split_whitespace().find_map(|field| field.strip_prefix("NodeAddr="));
    // A node without a NodeAddr shows its name.
    address
        .filter(|address| *address != name)
        .map(str::to_owned)
        .ok_or(io::ErrorKind::NotFound.into())
}
