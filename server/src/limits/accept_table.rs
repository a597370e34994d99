//! A bound on the connections of a TCP port whose callers are not authenticated.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use tokio::task::JoinHandle;

/// The tasks that serve connections, oldest first, each with its connection's source.
pub(crate) struct AcceptTable<Source> {
    capacity: usize,
    tasks: VecDeque<(Source, JoinHandle<()>)>,
}

impl<Source: Copy + Eq + Hash> AcceptTable<Source> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, tasks: VecDeque::new() }
    }

    /// Spawns `serve_future`. A full table first closes the oldest connection of the source that
    /// has the most, so that no source can keep another out. Returns whether it closed one.
    pub(crate) fn spawn(
        &mut self,
        source: Source,
        serve_future: impl Future<Output = ()> + Send + 'static,
    ) -> bool {
        self.tasks.retain(|(_, task)| !task.is_finished());
        let is_full = self.tasks.len() >= self.capacity;
        if is_full {
            self.evict_from_largest_source();
        }
        self.tasks.push_back((source, tokio::spawn(serve_future)));
        is_full
    }

    fn evict_from_largest_source(&mut self) {
        let mut counts = HashMap::<Source, usize>::new();
        self.tasks.iter().for_each(|(source, _)| *counts.entry(*source).or_default() += 1);
        let largest_count = counts.values().max();
        let index = self.tasks.iter().position(|(source, _)| counts.get(source) == largest_count);
        if let Some((_, task)) = index.and_then(|index| self.tasks.remove(index)) {
            task.abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn flood_evicts_only_its_own_source() {
        let mut table = AcceptTable::new(4);
        table.spawn("peer", std::future::pending());
        let eviction_count =
            (0..10).filter(|_| table.spawn("flood", std::future::pending())).count();
        assert_eq!((eviction_count, table.tasks.len(), table.tasks[0].0), (7, 4, "peer"));
    }
}
