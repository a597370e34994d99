//! Which ranks run on which node.

use std::fmt;

use anyhow::ensure;
use trunkline_proto::limits::MAX_SLOTS;

use super::hostfile::{Host, HostFile};

pub struct Layout {
    /// The nodes that have ranks. The first has rank 0, and is the root.
    pub nodes: Vec<NodeRanks>,
    /// Whether the nodes are all this machine.
    pub is_loopback_only: bool,
}

pub struct NodeRanks {
    pub host: Host,
    /// In ascending order.
    pub ranks: Vec<u32>,
}

impl Layout {
    /// Blocks of ranks whose sizes differ by at most one.
    pub fn from_node_count(count: u32, size: Option<u32>) -> anyhow::Result<Self> {
        let size = size.unwrap_or(count);
        ensure!(size >= count, "{size} ranks cannot fill {count} nodes; lower --nodes or raise -n");
        let first_rank = |node: u32| node * (size / count) + node.min(size % count);
        let name = |node| if count == 1 { "localhost".into() } else { format!("node{node}") };
        let nodes = (0..count).map(|node| NodeRanks {
            host: Host::new(name(node)),
            ranks: (first_rank(node)..first_rank(node + 1)).collect(),
        });
        Self { nodes: nodes.collect(), is_loopback_only: true }.validate_nodes()
    }

    /// Ranks fill slots in the file's order, and wrap around if there are more ranks than slots.
    pub fn from_host_file(file: HostFile, size: Option<u32>) -> anyhow::Result<Self> {
        let size = size.unwrap_or_else(|| file.entries.iter().map(|entry| entry.slots).sum());
        let mut nodes: Vec<_> =
            file.hosts.into_iter().map(|host| NodeRanks { host, ranks: Vec::new() }).collect();
        let (mut entries, mut assigned_count) = (file.entries, 0);
        while assigned_count < size {
            ensure!(
                !entries.is_empty(),
                "the hosts' max_slots allow {assigned_count} ranks, not {size}; lower -n or add hosts"
            );
            entries.retain(|entry| {
                let NodeRanks { host, ranks } = &mut nodes[entry.host];
                let free_slots =
                    host.max_slots.map_or(u32::MAX, |maximum| maximum - ranks.len() as u32);
                let count = entry.slots.min(free_slots).min(size - assigned_count);
                ranks.extend(assigned_count..assigned_count + count);
                assigned_count += count;
                count > 0
            });
        }
        nodes.retain(|node| !node.ranks.is_empty());
        nodes.sort_by_key(|node| node.ranks[0]);
        Self { nodes, is_loopback_only: false }.validate_nodes()
    }

    fn validate_nodes(self) -> anyhow::Result<Self> {
        for NodeRanks { host, ranks } in &self.nodes {
            let (name, count) = (&host.name, ranks.len());
            ensure!(
                count <= MAX_SLOTS as usize,
                "{name} would get {count} ranks, but a node takes at most {MAX_SLOTS} of one job"
            );
        }
        Ok(self)
    }

    pub fn size(&self) -> u32 {
        self.nodes.iter().map(|node| node.ranks.len() as u32).sum()
    }
}

/// `RANK HOST` on a line for each rank.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = vec![""; self.size() as usize];
        for node in &self.nodes {
            node.ranks.iter().for_each(|rank| names[*rank as usize] = &node.host.name);
        }
        names.iter().enumerate().try_for_each(|(rank, name)| writeln!(f, "{rank} {name}"))
    }
}
