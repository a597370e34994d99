//! The adapters' part of status.

use trunkline_proto::grpc::{RdmaDeviceStatus, RdmaPortStatus, RdmaStatus, ReceiveQueueStatus};

use crate::engine_pool::EnginePool;
use crate::transport::verbs::Adapters;

/// Returns the adapters' status, and the reason that RDMA is unusable, which is empty if it works.
pub(super) async fn get_rdma_status(engines: &EnginePool) -> (Option<RdmaStatus>, String) {
    let adapters = match engines.get_adapters() {
        Ok(adapters) => adapters.clone(),
        Err(reason) => return (None, reason.into()),
    };
    let expected = engines.is_rdma_expected();
    let query = tokio::task::spawn_blocking(move || {
        let reason = adapters.health().err().map(|error| error.to_string());
        let status = RdmaStatus { expected, ..convert_status(&adapters) };
        let has_adapters = !(status.ports.is_empty() && status.skipped.is_empty());
        (has_adapters.then_some(status), reason.unwrap_or_default())
    });
    query.await.unwrap_or_default()
}

fn convert_status(adapters: &Adapters) -> RdmaStatus {
    let status = adapters.status();
    let ports = status.ports.into_iter().map(|port| RdmaPortStatus {
        name: port.name,
        description: port.description,
        gid_index: port.gid_index.into(),
        mtu_bytes: port.mtu_bytes,
        megabits_per_second: port.megabits_per_second,
        standby: port.is_standby,
        counters: port.counters.into_iter().collect(),
    });
    let receive_queues = status.classes.iter().map(|queue| ReceiveQueueStatus {
        shared: queue.class.is_shared,
        buffer_bytes: queue.class.buffer_bytes,
        buffers: queue.buffers,
        max_buffers: queue.class.buffers,
        frames: queue.frames,
        low_water_events: queue.low_water_events,
    });
    let devices = status.devices.into_iter().map(|device| RdmaDeviceStatus {
        name: device.name,
        driver: device.driver.unwrap_or_default(),
        pci_address: device.pci_address.unwrap_or_default(),
        numa_node: device.numa_node,
        firmware: device.limits.firmware,
        vendor_id: device.limits.vendor_id,
        part_id: device.limits.part_id,
        max_srq_depth: device.limits.max_shared_receives,
        max_queue_depth: device.limits.max_work_requests,
        max_cq_entries: device.limits.max_cq_entries,
        max_queue_pairs: device.limits.max_queue_pairs,
        max_memory_regions: device.limits.max_memory_regions,
        inline_bytes: device.inline_bytes,
    });
    RdmaStatus {
        devices: devices.collect(),
        reclaimed_buffers: status.reclaimed_buffers,
        expected: false,
        ports: ports.collect(),
        skipped: status
            .skipped_ports
            .into_iter()
            .map(|skipped_port| (skipped_port.name, skipped_port.reason))
            .collect(),
        receive_queues: receive_queues.collect(),
        queue_pairs: status.queue_pairs,
        receiver_not_ready: status.receiver_not_ready,
        eager_frames_sent: status.eager_frames_sent,
        eager_frames_received: status.eager_frames_received,
        eager_rings: status.assigned_ring_count,
        eager_ring_loans: status.ring_assignments,
        pinned_bytes: status.pinned_bytes.map(|(name, bytes)| (name.into(), bytes)).into(),
        cache_limit_bytes: adapters.sizing().cache_bytes,
        cache_hits: status.cache_hits,
        cache_misses: status.cache_misses,
        cache_evictions: status.cache_evictions,
        bulk_bytes_written: status.bulk_bytes_written,
    }
}
