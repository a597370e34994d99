//! The relays of a group, through which data crosses the network once for each node.
//!
//! The member with index `i` on its node sends to the member with index `i % count` on each other
//! node, where `count` is that node's number of members. That member is its *relay* there.

/// One rank's view of the relays. All ranks are ranks in the group.
pub(crate) struct Relays {
    /// The members of each other node.
    remote_nodes: Vec<Vec<u32>>,
    /// By index on this node: the member itself, and then the members whose relay it is.
    sources: Vec<Vec<u32>>,
    local_index: usize,
}

impl Relays {
    pub(crate) fn new(locals: Vec<u32>, local_index: usize, remote_nodes: Vec<Vec<u32>>) -> Self {
        let mut sources: Vec<_> = locals.iter().map(|&member| vec![member]).collect();
        for (index, &member) in remote_nodes.iter().flat_map(|node| node.iter().enumerate()) {
            sources[index % locals.len()].push(member);
        }
        Self { remote_nodes, sources, local_index }
    }

    /// This rank's relay on each other node, with that node's members.
    pub(crate) fn iter_targets(&self) -> impl Iterator<Item = (usize, &[u32])> {
        self.remote_nodes
            .iter()
            .map(|node| (node[self.local_index % node.len()] as usize, &node[..]))
    }

    /// The members whose data the member with `local_index` publishes on this node, itself first.
    pub(crate) fn get_sources(&self, local_index: usize) -> &[u32] {
        &self.sources[local_index]
    }

    /// The most members that any node has.
    pub(crate) fn get_max_node_size(&self) -> usize {
        self.remote_nodes.iter().map(Vec::len).fold(self.sources.len(), usize::max)
    }
}
