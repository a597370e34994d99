//! [`CommandHandler`] owns what reaches an engine from outside its completion queues: the commands of
//! other threads, and the addition and failure of adapters.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::adapters::EngineResources;
use super::budget::PoolBudget;
use super::bulk::BulkTransfers;
use super::command_queue::VerbsCommand;
use super::connection::RdmaConnection;
use super::connection_table::ConnectionTable;
use super::lane::DrainState;
use super::pools::PoolTable;
use super::queues::DeviceQueues;
use super::sys::DeviceEvent;
use super::wait_set::WaitSet;
use super::{Settings, Sizing};

pub(super) struct CommandHandler {
    settings: Settings,
    budget: Arc<PoolBudget>,
    engine_count: u64,
    commands: mpsc::Receiver<VerbsCommand>,
    wait_set: WaitSet,
    /// Whether an adapter may have failed, or the pools' size may have changed.
    have_devices_changed: bool,
}

impl CommandHandler {
    pub(super) fn new(
        resources: &EngineResources,
        commands: mpsc::Receiver<VerbsCommand>,
        settings: &Settings,
        sizing: &Sizing,
    ) -> io::Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            budget: resources.budget.clone(),
            engine_count: sizing.total_bytes / sizing.engine_bytes,
            commands,
            wait_set: WaitSet::new(resources.command_sender.wake_event.clone())?,
            have_devices_changed: false,
        })
    }

    pub(super) fn have_devices_changed(&self) -> bool {
        self.have_devices_changed
    }

    pub(super) fn mark_devices_changed(&mut self) {
        self.have_devices_changed = true;
    }

    /// Readable when there is a command, a completion event or an expired timer.
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.wait_set.as_fd()
    }

    /// Returns whether the descriptor will become readable after `timeout`.
    pub(super) fn start_timer(&mut self, timeout: Duration) -> bool {
        self.wait_set.start_timer(timeout).is_ok()
    }

    /// Consumes the events that have ended a sleep.
    pub(super) fn consume_events(&mut self, pools: &mut PoolTable) {
        self.wait_set.consume_events(|device, has_error| {
            let Some(pools) = pools.get_mut(device) else { return };
            pools.queues.completions.take_notification();
            pools.is_armed = false;
            if has_error {
                pools.queues.mark_failed();
                self.have_devices_changed = true;
            }
        });
    }

    /// Returns whether there was any command.
    #[inline]
    pub(super) fn process_commands(
        &mut self,
        connections: &mut ConnectionTable,
        pools: &mut PoolTable,
        bulk: &mut BulkTransfers,
    ) -> bool {
        let mut has_commands = false;
        while let Ok(command) = self.commands.try_recv() {
            has_commands = true;
            self.handle_command(command, connections, pools, bulk);
        }
        has_commands
    }

    fn handle_command(
        &mut self,
        command: VerbsCommand,
        connections: &mut ConnectionTable,
        pools: &mut PoolTable,
        bulk: &mut BulkTransfers,
    ) {
        match &command {
            VerbsCommand::AddFrameLanes(_, lanes, _) => self.add_device(&lanes[0].queues, pools),
            VerbsCommand::AddBulkLane(_, lane, _) => self.add_device(&lane.queues, pools),
            VerbsCommand::PoolGrown(queues, ..) => self.add_device(queues, pools),
            _ => {}
        }
        let settings = &self.settings;
        match command {
            VerbsCommand::AddPending(serial) => {
                let connection = RdmaConnection::new(serial, settings.eager_rdma_threshold);
                connections.add_pending_connection(connection);
            }
            VerbsCommand::CancelPending(serial) => {
                let key = connections.find_key(serial).expect("AddPending came first");
                connections.close_connection(key, None, pools);
            }
            VerbsCommand::AddFrameLanes(serial, lanes, path) => {
                connections.add_frame_lanes(serial, lanes, path, pools);
            }
            VerbsCommand::AddBulkLane(serial, lane, state) => {
                connections.add_bulk_lane(serial, *lane, state, pools);
            }
            VerbsCommand::ActivateLanes { serial, active_ids, unused_ids } => {
                let Some(key) = connections.find_key(serial) else { return };
                unused_ids.iter().for_each(|&id| connections.close_bulk_lane(key, id, None, pools));
                connections.activate_lanes(key, &active_ids);
            }
            VerbsCommand::AbandonLanes(serial, ids) => {
                let Some(key) = connections.find_key(serial) else { return };
                let reason = Some("its handshake was abandoned");
                ids.iter().for_each(|&id| connections.close_bulk_lane(key, id, reason, pools));
            }
            VerbsCommand::Stopped(key, results) => connections.closing.mark_stopped(key, &results),
            VerbsCommand::Destroyed(key) => connections.closing.mark_destroyed(key),
            VerbsCommand::Registered(entry, result, duration) => {
                self.have_devices_changed |= result.is_err();
                bulk.complete_registration(entry, result, duration);
            }
            VerbsCommand::PoolGrown(queues, kind, result) => {
                pools[queues.device_id].finish_growth(kind, result);
            }
            VerbsCommand::Event(device, event) => {
                Self::handle_device_event(device, event, connections, pools)
            }
            VerbsCommand::PortsChanged(selection) => {
                connections.fail_outdated_lanes(&selection, settings, pools);
                self.have_devices_changed = true;
            }
            VerbsCommand::EvictIdleChunks => bulk.evict_idle_chunks(),
            VerbsCommand::SetCacheLimits { job, user } => bulk.set_cache_limits(job, user),
        }
    }

    fn add_device(&mut self, queues: &Arc<DeviceQueues>, pools: &mut PoolTable) {
        self.have_devices_changed = true;
        if pools.add_device(queues)
            && self.wait_set.add_channel(queues.device_id, queues.completions.as_fd()).is_err()
        {
            queues.mark_failed();
        }
    }

    /// Gives up the adapters that have failed, and fits the cache to what the others leave.
    pub(super) fn update_devices(
        &mut self,
        connections: &mut ConnectionTable,
        pools: &mut PoolTable,
        bulk: &mut BulkTransfers,
    ) {
        self.have_devices_changed = false;
        let failed_pools = pools.iter().filter(|pools| pools.queues.has_failed());
        for id in failed_pools.map(|pools| pools.queues.device_id).collect::<Vec<_>>() {
            let queues = &pools[id].queues;
            self.wait_set.remove_channel(queues.completions.as_fd());
            bulk.invalidate_device(id);
            let reason = format!("{} has failed or been removed", queues.device_name);
            for location in pools[id].list_lanes() {
                connections.fail_lane(location, &reason, pools);
            }
            pools.remove_unused_device(id);
        }
        // Half of an adapter's memory regions are left for the pools and for other programs.
        let region_counts = pools.iter().map(|pools| pools.queues.max_memory_regions / 2);
        let max_region_count = region_counts.filter(|&count| count > 0).min().unwrap_or(u32::MAX);
        let max_bytes = self.budget.get_cache_limit();
        bulk.resize_cache(max_bytes, u64::from(max_region_count) / self.engine_count);
    }

    /// Every engine receives every event, and ignores those of other engines' queue pairs.
    fn handle_device_event(
        device: usize,
        event: DeviceEvent,
        connections: &mut ConnectionTable,
        pools: &mut PoolTable,
    ) {
        if let DeviceEvent::QueuePairFailed(number) | DeviceEvent::LastWqeReached(number) = event
            && let Some(location) = pools.get_mut(device).and_then(|it| it.find_lane(number))
        {
            let drain = &mut connections.get_lane_mut(location).drain;
            if event == DeviceEvent::LastWqeReached(number) && *drain == DrainState::Attached {
                *drain = DrainState::Detached;
            }
            let reason = format!("a queue pair stopped (number {number})");
            connections.fail_lane(location, &reason, pools);
        }
    }
}
