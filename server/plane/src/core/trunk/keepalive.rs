//! The keepalive tick, which applies the timeouts of connections and trunks, and the handshake that
//! closes idle connections.

use std::time::Duration;

use trunkline_proto::wire::Record;

use super::table::TrunkTable;
use crate::core::common::context::Context;
use crate::core::common::keys::TrunkKey;
use crate::core::connection::{ConnectionTable, Liveness};
use crate::transport::{ConnectionId, TransportKind};

/// The minimum idle time of a connection that is closed because of `max_trunks`. It keeps a job
/// that needs more trunks than that from reconnecting continuously.
const MIN_IDLE_TIME: Duration = Duration::from_millis(100);

impl TrunkTable {
    pub fn handle_tick_timer(
        &mut self,
        has_inbound_flows: impl Fn(TrunkKey) -> bool,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        self.has_tick_timer = false;
        let remote = self.iter().filter(|(_, trunk)| trunk.node() != context.settings().node);
        for key in remote.map(|(key, _)| key).collect::<Vec<_>>() {
            self.arm_tick_timer(context);
            match self[key].connection {
                Some(id) => self.check_connection(id, connections, context),
                None => {
                    self.check_disconnected_trunk(key, has_inbound_flows(key), connections, context)
                }
            }
        }
        self.enforce_connection_limit(connections, context);
    }

    fn check_connection(
        &mut self,
        id: ConnectionId,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        let connection = &mut connections[id];
        let (key, liveness) = (connection.trunk(), connection.check_liveness(context));
        if connection.is_bulk_source_idle() {
            self[key].stalls_mut().clear_writes();
        }
        match liveness {
            Liveness::Alive => {}
            Liveness::Probing => connections.schedule_send(id),
            Liveness::Stalled(reason) => self.fail_connection(id, reason, connections, context),
            Liveness::NodeTimedOut => self.expire_trunk(key, connections, context),
        }
        if context.now() - connections[id].activity().used_at > context.settings().idle_timeout {
            self.request_close(id, connections, context);
        }
    }

    fn check_disconnected_trunk(
        &mut self,
        key: TrunkKey,
        has_inbound_flows: bool,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        let (trunk, timeout) = (&self[key], context.settings().link_timeout);
        let idle_duration = context.now() - trunk.activity.received_at;
        if !trunk.is_needed() {
            if idle_duration > timeout || !has_inbound_flows {
                self.remove_trunk(key, None, connections, context);
            }
        } else if trunk.is_connecting && idle_duration > timeout {
            self.expire_trunk(key, connections, context);
        } else if idle_duration > timeout / 2 {
            self.request_connection(key, context);
        }
    }

    fn expire_trunk(
        &mut self,
        key: TrunkKey,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        let timeout = humantime::format_duration(context.settings().link_timeout);
        let mut reason = format!("its node has not answered for {timeout} (link_timeout)");
        if !self[key].last_error.is_empty() {
            reason = format!("{reason}: {}", self[key].last_error);
        }
        self.remove_trunk(key, Some(reason), connections, context);
    }

    /// Starts to close the least recently used idle connections while more than `max_trunks` are
    /// open.
    pub fn enforce_connection_limit(
        &self,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        let max_count = context.settings().max_trunks;
        if connections.len() <= max_count {
            return;
        }
        let iter_open = || {
            connections.iter().filter(|connection| {
                connection.is_open() && connection.transport() != TransportKind::Loopback
            })
        };
        let excess_count = iter_open().count().saturating_sub(max_count);
        let mut candidates: Vec<_> = iter_open()
            .filter(|connection| connection.is_idle())
            .map(|connection| (connection.activity().used_at, connection.id()))
            .filter(|(used_at, _)| context.now() - *used_at >= MIN_IDLE_TIME)
            .collect();
        candidates.sort_unstable();
        for (_, id) in candidates.into_iter().take(excess_count) {
            self.request_close(id, connections, context);
        }
    }

    /// Enters the close handshake if that would interrupt nothing. Returns whether it did.
    fn try_begin_close(
        &self,
        id: ConnectionId,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) -> bool {
        let connection = &mut connections[id];
        let can_close = connection.is_open()
            && connection.is_idle()
            && !self[connection.trunk()].has_operations();
        if can_close {
            connection.begin_close(context);
        }
        can_close
    }

    fn request_close(
        &self,
        id: ConnectionId,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        if self.try_begin_close(id, connections, context) {
            connections.send_control_record(id, Record::CloseRequest {});
        }
    }

    pub fn handle_close_request(
        &self,
        id: ConnectionId,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        self.try_begin_close(id, connections, context);
        let is_accepted = connections[id].is_closing();
        connections.send_control_record(id, Record::CloseReply { agrees: is_accepted });
    }

    pub fn handle_close_reply(
        &mut self,
        id: ConnectionId,
        is_accepted: bool,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        if !connections[id].is_closing() {
            return;
        }
        if is_accepted {
            return self.finish_close(id, connections, context);
        }
        connections[id].cancel_close(context.now());
        self[connections[id].trunk()].needs_reconnect = false;
        connections.schedule_send(id);
    }

    pub fn handle_close_timer(
        &mut self,
        id: ConnectionId,
        connections: &mut ConnectionTable,
        context: &mut Context,
    ) {
        if connections
            .get(id)
            .is_some_and(|connection| connection.has_close_timed_out(context.now()))
        {
            self.finish_close(id, connections, context);
        }
    }
}
