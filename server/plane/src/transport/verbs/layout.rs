//! The sizes of one engine's queues and pools on one adapter, and what they pin.
//!
//! No verb tells what a provider pins for its own queues. The estimates follow mlx5, whose entries
//! are the largest of the common providers'.

use super::sizing::{
    INLINE_BYTES, MAX_CHUNK_BYTES, SEND_BUFFER_BYTES, get_probe_bytes, round_to_pages,
};
use super::sys::DeviceLimits;
use super::{Class, Sizing};

/// The maximum number of outstanding work requests over all send queues.
pub const MAX_SENDS: usize = 2048;
/// The maximum number of outstanding drain markers, in addition to `MAX_SENDS`.
pub const MAX_MARKERS: usize = 256;
/// Completion queue entries for drain markers, failed probes and drains that timed out.
const SPARE_ENTRIES: u32 = 768;
/// The size limit of a completion queue that serves per-trunk receive queues.
const MAX_PRIVATE_CQ_ENTRIES: u32 = (1 << 17) - 1;
/// A bulk lane's private receive queue for write notifications, used if no class is shared.
const NOTIFICATION_CLASS: Class = Class { is_shared: false, buffer_bytes: 128, buffers: 31 };
/// Send queues are short because each trunk has its own. Adapters add 1 and round up to a power of
/// two.
const LARGE_QUEUE_DEPTH: u32 = 31;
const SMALL_QUEUE_DEPTH: u32 = 15;

/// The initial sizes of an SRQ and a send pool. The counts are clamped to [`INITIAL_BUFFER_RANGE`].
const INITIAL_RECEIVE_BYTES: u32 = 512 << 10;
const INITIAL_SEND_BYTES: u32 = 64 << 10;
const INITIAL_BUFFER_RANGE: (u32, u32) = (4, 64);
/// An SRQ grows until it has this much for each lane.
pub const RECEIVE_BYTES_PER_LANE: u64 = 8 << 10;

/// The vendor id of Soft-RoCE, whose queues are the kernel's.
const SOFTWARE_VENDOR_ID: u32 = 0xff_ffff;
const CQ_ENTRY_BYTES: u64 = 64;
const SRQ_ENTRY_BYTES: u64 = 32;
const RECEIVE_ENTRY_BYTES: u64 = 16;
/// A send queue entry without its data.
const SEND_HEADER_BYTES: u64 = 196;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PoolKind {
    /// The SRQ of the class with this index.
    Receive(usize),
    /// The send buffers whose size has this index.
    Send(usize),
    Rings,
}

#[derive(Debug, Clone, Copy)]
pub enum LaneRole {
    /// The first lane also carries eager RDMA and the transport's own messages.
    Frames {
        class: usize,
        is_first: bool,
    },
    Bulk,
}

impl LaneRole {
    pub fn get_send_depth(self) -> u32 {
        match self {
            Self::Frames { is_first: false, .. } => SMALL_QUEUE_DEPTH,
            _ => LARGE_QUEUE_DEPTH,
        }
    }

    pub fn sends_inline(self) -> bool {
        matches!(self, Self::Frames { is_first: true, .. })
    }
}

pub struct QueueLayout {
    /// The receive classes, within the adapter's limits.
    pub classes: Vec<Class>,
    pub cq_entries: u32,
    /// Those of them that are for per-trunk receive queues.
    pub private_entries: u32,
    are_queues_pinned: bool,
    sizing: Sizing,
}

impl QueueLayout {
    pub fn new(sizing: &Sizing, limits: &DeviceLimits) -> Self {
        let fixed_entries = MAX_SENDS as u32 + SPARE_ENTRIES;
        let max_per_class =
            limits.max_cq_entries.saturating_sub(fixed_entries) / sizing.classes.len() as u32;
        let fit_class = |class: &Class| {
            let class = if limits.max_shared_receives > 0 { *class } else { class.to_per_trunk() };
            let depth =
                if class.is_shared { limits.max_shared_receives } else { limits.max_work_requests };
            Class { buffers: class.buffers.min(depth).min(max_per_class), ..class }
        };
        let classes: Vec<_> = sizing.classes.iter().map(fit_class).collect();
        let (shared, private): (Vec<Class>, Vec<Class>) =
            classes.iter().partition(|it| it.is_shared);
        let count_buffers = |classes: &[Class]| classes.iter().map(|it| it.buffers).sum::<u32>();
        let shared_entries = fixed_entries + count_buffers(&shared);
        // As many trunks as the budget has buffers for.
        let trunk_count = sizing.pool_bytes.checked_div(private.iter().map(Class::bytes).sum());
        let trunk_entries = u64::from(count_buffers(&private) + NOTIFICATION_CLASS.buffers);

        let private_entries = (trunk_count.unwrap_or(0) * trunk_entries)
            .min(MAX_PRIVATE_CQ_ENTRIES.saturating_sub(shared_entries).max(shared_entries).into())
            .min(limits.max_cq_entries.saturating_sub(shared_entries).into())
            as u32;
        Self {
            classes,
            cq_entries: shared_entries + private_entries,
            private_entries,
            are_queues_pinned: limits.vendor_id != SOFTWARE_VENDOR_ID,
            sizing: sizing.clone(),
        }
    }

    /// The receive class of a lane, with its index unless it receives only notifications.
    pub fn get_class(&self, role: LaneRole) -> (Option<usize>, Class) {
        let index = match role {
            LaneRole::Frames { class, .. } => Some(class),
            LaneRole::Bulk => self.classes.iter().position(|class| class.is_shared),
        };
        (index, index.map_or(NOTIFICATION_CLASS, |index| self.classes[index]))
    }

    /// The pools that a lane uses.
    pub fn list_pools(&self, role: LaneRole) -> Vec<PoolKind> {
        let (index, class) = self.get_class(role);
        let mut pools = Vec::from_iter(index.filter(|_| class.is_shared).map(PoolKind::Receive));
        if role.sends_inline() {
            pools.extend([PoolKind::Send(0), PoolKind::Send(1), PoolKind::Rings]);
        }
        pools
    }

    pub fn get_buffer_bytes(&self, kind: PoolKind) -> u32 {
        match kind {
            PoolKind::Receive(class) => self.classes[class].buffer_bytes,
            PoolKind::Send(size) => SEND_BUFFER_BYTES[size],
            PoolKind::Rings => self.sizing.ring_bytes as u32,
        }
    }

    pub fn get_max_count(&self, kind: PoolKind) -> u32 {
        match kind {
            PoolKind::Receive(class) => self.classes[class].buffers,
            PoolKind::Send(size) => self.sizing.send_buffers[size],
            PoolKind::Rings => self.sizing.rings,
        }
    }

    /// How many buffers to add to a pool that has `count`. It doubles, by at most 2 MiB at a time.
    pub fn get_growth(&self, kind: PoolKind, count: u32) -> u32 {
        let bytes = self.get_buffer_bytes(kind);
        let double_count = |initial_bytes: u32| {
            count.max((initial_bytes / bytes).clamp(INITIAL_BUFFER_RANGE.0, INITIAL_BUFFER_RANGE.1))
        };
        let added_count = match kind {
            PoolKind::Receive(_) => double_count(INITIAL_RECEIVE_BYTES),
            PoolKind::Send(_) => double_count(INITIAL_SEND_BYTES),
            PoolKind::Rings => 1,
        };
        added_count.min(MAX_CHUNK_BYTES as u32 / bytes).min(self.get_max_count(kind) - count)
    }

    /// What the provider pins for the completion queue and the SRQs.
    pub fn estimate_shared_queue_bytes(&self) -> u64 {
        let shared_classes = self.classes.iter().filter(|class| class.is_shared);
        // mlx5 doubles an SRQ, for a wait queue.
        let queues = shared_classes.map(|class| (2 * class.buffers, SRQ_ENTRY_BYTES));
        let bytes =
            queues.chain([(self.cq_entries, CQ_ENTRY_BYTES)]).map(|(depth, entry_bytes)| {
                round_to_pages(u64::from(depth + 1).next_power_of_two() * entry_bytes)
            });
        bytes.sum::<u64>() * u64::from(self.are_queues_pinned)
    }

    /// What the provider pins for a lane's queue pair.
    pub fn estimate_queue_pair_bytes(&self, role: LaneRole) -> u64 {
        let data_bytes = if role.sends_inline() { INLINE_BYTES.into() } else { 16 };
        let entry_bytes = (SEND_HEADER_BYTES + data_bytes).next_multiple_of(64);
        let send_bytes = (u64::from(role.get_send_depth()) * entry_bytes).next_power_of_two();
        let receive_bytes = match self.get_class(role) {
            (_, Class { is_shared: true, .. }) => 0,
            (_, class) => u64::from(class.buffers).next_power_of_two() * RECEIVE_ENTRY_BYTES,
        };
        round_to_pages(send_bytes + receive_bytes) * u64::from(self.are_queues_pinned)
    }

    /// What pool `kind` pins under light traffic, when `lane_count` lanes use it.
    fn estimate_pool_bytes(&self, kind: PoolKind, lane_count: u64) -> u64 {
        let buffer_bytes = u64::from(self.get_buffer_bytes(kind));
        let min_bytes = match kind {
            PoolKind::Receive(_) => lane_count * RECEIVE_BYTES_PER_LANE,
            PoolKind::Send(_) => lane_count.min(1),
            PoolKind::Rings => lane_count * buffer_bytes,
        };
        let mut count = 0;
        while u64::from(count) * buffer_bytes < min_bytes && count < self.get_max_count(kind) {
            count += self.get_growth(kind, count);
        }
        round_to_pages(u64::from(count) * buffer_bytes)
    }
}

/// What one engine pins under light traffic, besides its registration cache.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct PinnedEstimate {
    /// The provider's queues, and the probe pages.
    pub queue_bytes: u64,
    /// Receive buffers.
    pub receive_bytes: u64,
    /// Send buffers.
    pub send_bytes: u64,
    /// Eager RDMA rings.
    pub ring_bytes: u64,
}

impl Sizing {
    /// The estimate for `trunk_count` trunks, each with `bulk_lane_count` bulk lanes on each of
    /// `adapter_count` hardware adapters. The trunks' frames are spread evenly over the adapters.
    pub fn estimate_pinned_bytes(
        &self,
        trunk_count: u64,
        adapter_count: u64,
        bulk_lane_count: u64,
        has_srqs: bool,
    ) -> PinnedEstimate {
        let limits = DeviceLimits {
            max_shared_receives: if has_srqs { u32::MAX } else { 0 },
            max_work_requests: u32::MAX,
            max_cq_entries: 1 << 22,
            ..DeviceLimits::default()
        };
        let (layout, mut estimate) = (QueueLayout::new(self, &limits), PinnedEstimate::default());
        for adapter in 0..adapter_count {
            let frame_trunk_count = (trunk_count + adapter) / adapter_count;
            let frame_roles = (0..self.classes.len())
                .map(|class| (LaneRole::Frames { class, is_first: class == 0 }, frame_trunk_count));
            let mut pools = Vec::<(PoolKind, u64)>::new();
            estimate.queue_bytes += layout.estimate_shared_queue_bytes() + get_probe_bytes();
            for (role, count) in
                frame_roles.chain([(LaneRole::Bulk, trunk_count * bulk_lane_count)])
            {
                estimate.queue_bytes += count * layout.estimate_queue_pair_bytes(role);
                if let (_, class @ Class { is_shared: false, .. }) = layout.get_class(role) {
                    estimate.receive_bytes += count * round_to_pages(class.bytes());
                }
                for kind in layout.list_pools(role) {
                    match pools.iter_mut().find(|(listed_kind, _)| *listed_kind == kind) {
                        Some((_, lane_count)) => *lane_count += count,
                        None => pools.push((kind, count)),
                    }
                }
            }
            for (kind, lane_count) in pools {
                *match kind {
                    PoolKind::Receive(_) => &mut estimate.receive_bytes,
                    PoolKind::Send(_) => &mut estimate.send_bytes,
                    PoolKind::Rings => &mut estimate.ring_bytes,
                } += layout.estimate_pool_bytes(kind, lane_count);
            }
        }
        estimate
    }
}
