//! The faults that the simulator injects, and their repair.

use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::node::SHORT_TIMEOUT;
use super::system::{ProcessId, SimulatedSystem};
use super::trace::trace;
use crate::core::EngineCommand;

/// A fault of one node, of its link to `peer`, or of one of its processes.
#[derive(Debug, Clone, Copy)]
pub(super) enum Fault {
    /// Kills the service, and starts one with other settings at once.
    RestartService,
    KillService,
    StopService,
    /// `index` selects among the node's processes.
    KillProcess {
        index: usize,
    },
    StopProcess {
        index: usize,
    },
    Partition {
        peer: usize,
    },
    /// Blackholes the current connection only.
    BlackholeConnection {
        peer: usize,
    },
    BreakConnection {
        peer: usize,
    },
    /// The `BreakLane` command.
    BreakLane {
        peer: usize,
    },
    /// Stalls one frame lane, or with `None` the bulk lanes, in one direction.
    StallLane {
        peer: usize,
        side: usize,
        lane: Option<usize>,
    },
    DropFrame {
        peer: usize,
        side: usize,
        lane: usize,
    },
    /// Stalls the node's direct connections. Resets need no fault, as any job may have them.
    StallDirect,
    /// Ends the node's outage and partitions, and continues its stopped processes.
    Repair,
}

impl Fault {
    pub(super) fn choose(peer: usize, lane_count: usize, random: &mut impl RngExt) -> Self {
        let (index, side) = (random.random_range(0..64), random.random_range(0..2));
        let lane = random.random_range(0..lane_count);
        let weighted_faults = [
            (10, Self::RestartService),
            (3, Self::KillService),
            (4, Self::StopService),
            (1, Self::KillProcess { index }),
            (4, Self::StopProcess { index }),
            (5, Self::Partition { peer }),
            (1, Self::BlackholeConnection { peer }),
            (5, Self::BreakConnection { peer }),
            (2, Self::BreakLane { peer }),
            (2, Self::StallLane { peer, side, lane: Some(lane) }),
            (2, Self::StallLane { peer, side, lane: None }),
            (2, Self::DropFrame { peer, side, lane }),
            (3, Self::StallDirect),
            (22, Self::Repair),
        ];
        weighted_faults.choose_weighted(random, |(weight, _)| *weight).unwrap().1
    }

    pub(super) fn inject(self, node: usize, system: &mut SimulatedSystem) {
        trace!("node {node}: {self:?}");
        match self {
            Self::RestartService => {
                system.kill_service(node);
                system.start_service(node);
            }
            Self::StallDirect => system.direct_mut().stall_sockets(node),
            Self::KillService => system.kill_service(node),
            Self::StopService => system.node_mut(node).set_stopped(true),
            Self::KillProcess { index } => {
                if let Some(id) = select_process(system, node, index) {
                    system.kill_process(id);
                }
            }
            Self::StopProcess { index } => {
                if let Some(id) = select_process(system, node, index) {
                    system.process_mut(id).set_stopped(true);
                }
            }
            Self::Partition { peer } => system.network_mut().set_partitioned(node, peer, true),
            Self::BreakLane { peer } => {
                system
                    .node_mut(node)
                    .send_trunk_command(peer, EngineCommand::BreakLane { node: None });
            }
            Self::BlackholeConnection { peer }
            | Self::BreakConnection { peer }
            | Self::StallLane { peer, .. }
            | Self::DropFrame { peer, .. } => {
                let Some(mut link) = system.network().lock_link(node, peer) else { return };
                match self {
                    Self::BlackholeConnection { .. } => link.is_blackholed = true,
                    Self::StallLane { side, lane: None, .. } => {
                        link.directions[side].is_bulk_stalled = true
                    }
                    Self::StallLane { side, lane, .. } => link.directions[side].stalled_lane = lane,
                    Self::DropFrame { side, lane, .. } => {
                        drop(link.directions[side].lanes[lane].pop_back())
                    }
                    _ => link.is_broken = true,
                }
            }
            // A stalled lane is not repaired: the engines must detect it, and reconnect.
            Self::Repair => {
                system.node_mut(node).set_stopped(false);
                system.start_service(node);
                for peer in 0..system.nodes().len() {
                    system.network_mut().set_partitioned(node, peer, false);
                }
                for id in system.list_processes(node) {
                    system.process_mut(id).set_stopped(false);
                }
            }
        }
    }
}

fn select_process(system: &SimulatedSystem, node: usize, index: usize) -> Option<ProcessId> {
    system.list_processes(node).into_iter().cycle().nth(index)
}

/// A time for which the current faults persist: often past a keepalive probe or a short timeout.
pub(super) fn choose_delay(random: &mut impl RngExt) -> Duration {
    SHORT_TIMEOUT.mul_f64(*[0.04, 0.04, 0.04, 0.2, 0.7, 1.7].choose(random).unwrap())
}
