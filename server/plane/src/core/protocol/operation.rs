//! The pulls, pushes, packed transfers and atomics of local endpoints, from the command to the
//! completion event. The table also owns the replies to peers' packed transfers.
//!
//! An operation uses its flow only for the address. It is repeated on every new connection, and
//! ends with the remote engine's answer or with its trunk.

use slotmap::SlotMap;
use trunkline_proto::atomic::Atomic;
use trunkline_proto::ids::OperationId;
use trunkline_proto::shm::{OperationStatus, PackedTransfer, RemoteTarget, Transfer};
use trunkline_proto::wire::{EndpointRef, Record, Token};

use super::atomics::hash_origin;
use super::outbound_flow::OutboundFlow;
use super::packed::{MemoryTables, PackedOperation, PackedRecord, PackedTarget};
use super::tables::Tables;
use crate::core::bulk::{PullOrigin, PullRequest};
use crate::core::common::event::CoreEvent;
use crate::core::common::keys::{OperationKey, PortKey, TrunkKey, decode_token, encode_token};
use crate::core::connection::{FrameBuilder, SendItem};
use crate::core::port::{Fence, PortTable};
use crate::transport::ConnectionId;

#[derive(Clone, Copy)]
pub(crate) enum OperationKind {
    /// The part that has not arrived yet.
    Pull(Transfer),
    Push(Transfer),
    Packed(PackedOperation),
    Atomic {
        target: RemoteTarget,
        atomic: Atomic,
        serial: u32,
        is_repeated: bool,
    },
}

impl From<PackedTransfer> for OperationKind {
    fn from(transfer: PackedTransfer) -> Self {
        Self::Packed(PackedOperation::new(transfer))
    }
}

struct Operation {
    port: PortKey,
    id: OperationId,
    trunk: TrunkKey,
    peer: EndpointRef,
    kind: OperationKind,
    /// Whether its endpoint has disconnected the peer, so that it is not repeated.
    is_abandoned: bool,
}

#[derive(Default)]
pub(crate) struct OperationTable {
    operations: SlotMap<OperationKey, Operation>,
    packed_target: PackedTarget,
}

impl OperationTable {
    pub fn len(&self) -> usize {
        self.operations.len()
    }

    pub fn memory_bytes(&self) -> usize {
        self.operations.capacity() * size_of::<Operation>() + self.packed_target.memory_bytes()
    }

    pub fn packed_target_mut(&mut self) -> &mut PackedTarget {
        &mut self.packed_target
    }

    /// Starts an operation on the receiver of `flow`, which is `None` if the flow has ended.
    pub fn start_operation(
        &mut self,
        port: PortKey,
        id: OperationId,
        flow: Option<&OutboundFlow>,
        kind: OperationKind,
        tables: &mut Tables,
    ) {
        let Some(flow) = flow else {
            // A fence, because the command may repeat an operation that an earlier service began.
            return tables
                .ports
                .add_fence(port, Fence::Completion(id, OperationStatus::PeerUnavailable));
        };
        let (trunk, peer) = (flow.trunk(), flow.receiver());
        let key =
            self.operations.insert(Operation { port, id, trunk, peer, kind, is_abandoned: false });
        tables.trunks[trunk].add_operation(key);
        self.queue_operation(key, tables);
    }

    /// Makes the operations on the receiver of `flow` fail as soon as their trunk has no connection.
    /// Until then the remote engine may access their memory, and ends them by itself.
    pub fn abandon_operations(&mut self, flow: &OutboundFlow, tables: &mut Tables) {
        for key in tables.trunks[flow.trunk()].list_operations() {
            let Operation { port, peer, is_abandoned, .. } = &mut self.operations[key];
            let EndpointRef { job, number, .. } = flow.receiver();
            *is_abandoned |= (*port, peer.job, peer.number) == (flow.port(), job, number);
        }
        if tables.trunks[flow.trunk()].connection().is_none() {
            self.fail_abandoned_operations(flow.trunk(), tables);
        }
    }

    fn fail_abandoned_operations(&mut self, trunk: TrunkKey, tables: &mut Tables) {
        let mut keys = tables.trunks[trunk].list_operations();
        keys.retain(|&key| self.operations[key].is_abandoned);
        self.fail_operations(keys, tables);
    }

    /// Queues an operation on its trunk's connection, or requests a connection.
    fn queue_operation(&mut self, key: OperationKey, tables: &mut Tables) {
        let Tables { context, ports, connections, trunks, .. } = tables;
        let Operation { port, trunk, peer, kind, .. } = self.operations[key];
        let Some(id) = trunks[trunk].connection() else {
            return trunks.request_connection(trunk, context);
        };
        let job = ports[port].job();
        if let OperationKind::Pull(Transfer { local, remote: source, len, .. }) = kind {
            let destination = RemoteTarget { window: RemoteTarget::AREA, offset: local };
            let origin = PullOrigin::Local(key);
            connections.queue_pull(
                id,
                job,
                PullRequest { origin, port, destination, peer, source, len },
            );
        } else if let OperationKind::Packed(packed) = &mut self.operations[key].kind {
            packed.rewind();
            connections.queue_item(id, job, SendItem::Packed(key), context.now());
        } else {
            connections.queue_item(id, job, SendItem::Operation(key), context.now());
        }
    }

    /// Packs the request for a push or an atomic. Returns false if it does not fit `frame`.
    pub fn pack_request(
        &mut self,
        key: OperationKey,
        frame: &mut FrameBuilder<'_>,
        ports: &PortTable,
    ) -> bool {
        let Some(Operation { port, peer, kind, .. }) = self.operations.get_mut(key) else {
            return true;
        };
        let (local_id, operation, to) = (ports[*port].address().id(), encode_token(key), *peer);
        match kind {
            OperationKind::Pull(_) => unreachable!("`BulkTarget` requests the chunks of a pull"),
            OperationKind::Packed(_) => unreachable!("it is queued as `SendItem::Packed`"),
            OperationKind::Push(transfer) => {
                let Transfer {
                    local: source, remote: RemoteTarget { window, offset }, len, ..
                } = *transfer;
                let from = EndpointRef { job: local_id.job, number: local_id.number, uid: to.uid };
                frame.add_record(&Record::Push { operation, to, window, offset, from, source, len })
            }
            OperationKind::Atomic { target, atomic, serial, is_repeated } => {
                let is_packed = frame.add_record(&Record::Atomic {
                    operation,
                    to,
                    window: target.window,
                    offset: target.offset,
                    atomic: *atomic,
                    origin: hash_origin(local_id),
                    serial: *serial,
                    is_repeated: *is_repeated,
                });
                *is_repeated |= is_packed;
                is_packed
            }
        }
    }

    /// Packs about `target_bytes` of a packed transfer. Returns `None` if `frame` is full.
    pub fn pack_ranges(
        &mut self,
        key: OperationKey,
        frame: &mut FrameBuilder<'_>,
        target_bytes: usize,
        tables: &mut MemoryTables<'_>,
    ) -> Option<PackedRecord> {
        let Some(Operation { port, peer, kind: OperationKind::Packed(packed), .. }) =
            self.operations.get_mut(key)
        else {
            return Some(PackedRecord::NONE);
        };
        let request = (encode_token(key), *peer);
        packed.pack_request(request, *port, frame, target_bytes, tables).unwrap_or_else(|status| {
            tables.context.push_core_event(CoreEvent::PullCompleted { operation: key, status });
            Some(PackedRecord::NONE)
        })
    }

    /// Handles a `Record::GatherData` on connection `id`.
    pub fn handle_gather_data(
        &mut self,
        id: ConnectionId,
        (token, position): (Token, u32),
        data: &[u8],
        tables: &mut Tables,
    ) {
        let Tables { context, jobs, ports, connections, .. } = tables;
        let (key, connection) = (decode_token(token), &connections[id]);
        let Some(Operation { port, trunk, kind: OperationKind::Packed(packed), .. }) =
            self.operations.get_mut(key)
        else {
            return;
        };
        if *trunk != connection.trunk() || packed.is_write() {
            return;
        }
        let counts = jobs[ports[*port].job()].counts_mut();
        counts.bulk_received[connection.transport() as usize].add(1, data.len());
        let status = match packed.store_data(
            *port,
            position,
            data,
            &mut MemoryTables { ports, jobs, context },
        ) {
            Ok(false) => return,
            Ok(true) => OperationStatus::Success,
            Err(status) => status,
        };
        self.finish_operation(key, status, 0, tables);
    }

    /// Handles the `Record::Completion` of any operation but a pull on connection `id`.
    pub fn handle_completion(
        &mut self,
        id: ConnectionId,
        token: Token,
        status: OperationStatus,
        value: u64,
        tables: &mut Tables,
    ) {
        let key = decode_token(token);
        let Some(&Operation { port, trunk, peer, kind, .. }) = self.operations.get(key) else {
            return;
        };
        if trunk != tables.connections[id].trunk() || matches!(kind, OperationKind::Pull(_)) {
            return;
        }
        if let OperationKind::Packed(packed) = &mut self.operations[key].kind
            && status == OperationStatus::Success
            && !packed.complete_bytes(value)
        {
            return;
        }
        if self.finish_operation(key, status, value, tables)
            && let OperationKind::Atomic { serial, .. } = kind
        {
            let origin = hash_origin(tables.ports[port].address().id());
            let ack = Record::AtomicAck { to: peer, origin, serial };
            tables.connections.send_record_delayed(id, ack, &mut tables.context);
        }
    }

    pub fn handle_event(&mut self, event: &CoreEvent, tables: &mut Tables) {
        match *event {
            CoreEvent::PullCompleted { operation, status } => {
                self.finish_operation(operation, status, 0, tables);
            }
            CoreEvent::ConnectionOpened(trunk) => {
                for key in tables.trunks[trunk].list_operations() {
                    self.queue_operation(key, tables);
                }
            }
            CoreEvent::ConnectionDropped(ref dropped) => {
                self.packed_target.remove_gathers(dropped.trunk);
                for &(key, received_bytes) in &dropped.pull_progress {
                    self.advance_pull(key, received_bytes);
                }
                self.fail_abandoned_operations(dropped.trunk, tables);
            }
            CoreEvent::TrunkFailed { trunk, .. } => {
                self.fail_operations(tables.trunks[trunk].list_operations(), tables);
            }
            CoreEvent::JobRemoved(job) => {
                let operations = self.operations.iter();
                let owned =
                    operations.filter(|(_, operation)| tables.ports[operation.port].job() == job);
                self.fail_operations(owned.map(|(key, _)| key).collect(), tables);
            }
            CoreEvent::TrunkRemoved(_) | CoreEvent::PeerRejected { .. } => {}
        }
    }

    /// Removes the first `received_bytes` from a pull, so that the next connection skips them.
    fn advance_pull(&mut self, key: OperationKey, received_bytes: u64) {
        if let Some(Operation { kind: OperationKind::Pull(transfer), .. }) =
            self.operations.get_mut(key)
        {
            transfer.local += received_bytes;
            transfer.remote.offset = transfer.remote.offset.saturating_add(received_bytes);
            transfer.len -= received_bytes;
        }
    }

    fn fail_operations(&mut self, keys: Vec<OperationKey>, tables: &mut Tables) {
        for key in keys {
            self.finish_operation(key, OperationStatus::PeerUnavailable, 0, tables);
        }
    }

    /// Ends an operation, unless it has ended already. Returns whether its completion event is in
    /// shared memory.
    fn finish_operation(
        &mut self,
        key: OperationKey,
        status: OperationStatus,
        value: u64,
        tables: &mut Tables,
    ) -> bool {
        let Tables { context, jobs, ports, connections, trunks } = tables;
        let Some(Operation { port, id, trunk, kind, .. }) = self.operations.remove(key) else {
            return false;
        };
        trunks[trunk].remove_operation(key);
        // A failed transfer, or an attempt on a dropped connection, may still access the buffer.
        let may_access_buffer = !matches!(kind, OperationKind::Atomic { .. })
            && (status == OperationStatus::PeerUnavailable
                || connections.has_dropped_connections());
        if may_access_buffer {
            ports.add_fence(port, Fence::Completion(id, status));
            return false;
        }
        ports.complete_operation(port, id, (status, value), jobs, context)
    }
}
