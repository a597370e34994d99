//! Decides which paths between two nodes are probed, and which of those that work are used.
//!
//! A *rail* is a path that a trunk uses. Each port is in at most one rail of a trunk, and a rail
//! has one bulk lane or several. In the lists here, a path appears once for each lane.

use std::cmp::Reverse;

use trunkline_proto::grpc::RdmaPort;

use super::path::{self, Path};
use super::port_selection::UsablePort;
use super::probe_history::ProbeHistory;
use super::{Error, Settings};

/// The maximum number of a peer's port addresses that are considered.
const MAX_OFFERED_PORTS: usize = 256;
/// The maximum number of bulk lanes in one handshake.
pub const MAX_ROUTES: usize = 128;
/// A port is on standby if the fastest is more than this many times as fast.
const MAX_SPEED_RATIO: u32 = 4;

/// Which paths are probed. Each takes a queue pair on both nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProbeScope {
    /// The best guess for each port.
    Best,
    /// Also those that their addresses make equally likely, as on fabrics with one prefix.
    Ties,
    All,
}

pub struct Pairing {
    /// The lanes to probe, best first.
    pub candidates: Vec<Path>,
    /// The lanes that would be added if every path worked.
    pub possible_lane_count: usize,
    pub has_other_paths: bool,
}

/// Whether a port of `speed` is used beside one of `best_speed`.
pub fn is_fast_enough(speed: u32, best_speed: u32) -> bool {
    speed.saturating_mul(MAX_SPEED_RATIO) >= best_speed
}

/// Lists the paths to `offered_ports` that could add to a trunk's `current` lanes.
pub fn pair_ports(
    ports: &[UsablePort],
    offered_ports: &[RdmaPort],
    current: &[Path],
    scope: ProbeScope,
    history: &ProbeHistory,
    settings: &Settings,
) -> Result<Pairing, Error> {
    let offered_ports = &offered_ports[..offered_ports.len().min(MAX_OFFERED_PORTS)];
    let mut paths = path::list_paths(ports, offered_ports, settings)?;
    paths.retain(|path| !select_lanes(current, [path], settings).is_empty());
    paths.sort_by_cached_key(|path| {
        let is_named_alike = path.local.name == path.remote.name;
        let likelihood = (history.has_reached_port(path), path.get_affinity(), is_named_alike);
        (history.has_failed(path), get_tier(path), Reverse(likelihood))
    });
    let repeat_lanes = |path| std::iter::repeat_n(path, Path::get_lane_count(path));
    let lanes: Vec<_> = paths.iter().flat_map(repeat_lanes).collect();
    let best_indexes = select_lanes(current, lanes.iter().copied(), settings);
    let has_unfailed_path = lanes.first().is_some_and(|path| !history.has_failed(path));
    let is_tie = |path: &Path| {
        let mut best_paths = best_indexes.iter().map(|&index| lanes[index]);
        best_paths
            .any(|best| best.local.name == path.local.name && get_tier(best) == get_tier(path))
    };
    let is_candidate = |index: &usize| match scope {
        _ if best_indexes.contains(index) => {
            scope == ProbeScope::All || !(has_unfailed_path && history.has_failed(lanes[*index]))
        }
        ProbeScope::Best => false,
        ProbeScope::Ties => is_tie(lanes[*index]),
        ProbeScope::All => true,
    };
    let mut indexes: Vec<_> = (0..lanes.len()).filter(is_candidate).collect();
    indexes.sort_by_key(|index| !best_indexes.contains(index));
    indexes.truncate(MAX_ROUTES);
    Ok(Pairing {
        has_other_paths: scope != ProbeScope::All && indexes.len() < lanes.len(),
        candidates: indexes.into_iter().map(|index| lanes[index].clone()).collect(),
        possible_lane_count: best_indexes.len(),
    })
}

/// Lower is better.
fn get_tier(path: &Path) -> impl Ord + use<> {
    (Reverse(path.megabits_per_second()), path.local.network, !path.is_on_link)
}

/// Returns the indexes of the `lanes`, best first, that can be added to the `current` ones.
pub fn select_lanes<'a>(
    current: &'a [Path],
    lanes: impl IntoIterator<Item = &'a Path, IntoIter: Clone>,
    settings: &Settings,
) -> Vec<usize> {
    let (lanes, mut used_lanes) = (lanes.into_iter(), Vec::from_iter(current));
    let speeds = current.iter().chain(lanes.clone().take(1)).map(Path::megabits_per_second);
    let best_speed = speeds.max().unwrap_or(0);
    let mut indexes = Vec::new();
    for (index, path) in lanes.enumerate() {
        let shares_port = |used: &&&Path| {
            used.local.name == path.local.name || used.remote.name == path.remote.name
        };
        let overlaps: Vec<_> = used_lanes.iter().filter(shares_port).collect();
        let has_space = if overlaps.is_empty() {
            let mut rails: Vec<_> = used_lanes.iter().map(|used| &used.local.name).collect();
            rails.sort_unstable();
            rails.dedup();
            rails.len() < settings.max_ports
        } else {
            overlaps.len() < path.get_lane_count() && overlaps.iter().all(|used| **used == path)
        };
        if has_space && is_fast_enough(path.megabits_per_second(), best_speed) {
            used_lanes.push(path);
            indexes.push(index);
        }
    }
    indexes
}
