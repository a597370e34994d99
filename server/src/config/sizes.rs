//! The sizes that follow from `memory_budget` unless they are set explicitly.

use bytesize::ByteSize;
use trunkline_proto::grpc::ClientSettings;

use super::{Config, ConfigError, Transport, format_exact_size};
use crate::transport::verbs::{self, Sizing};

const MIN_AUTO_BUDGET_BYTES: u64 = 64 << 20;

impl Config {
    /// `memory_budget`, with "auto" resolved for this node.
    pub fn budget_bytes(&self) -> u64 {
        self.memory_budget.unwrap_or_else(|| {
            let system = rustix::system::sysinfo();
            let total_bytes = system.totalram as u64 * u64::from(system.mem_unit);
            (total_bytes / 50).next_multiple_of(1 << 20).max(MIN_AUTO_BUDGET_BYTES)
        })
    }

    /// `chunk_size`, with "auto" resolved.
    pub fn chunk_bytes(&self) -> u64 {
        self.chunk_size.unwrap_or_else(|| self.divide_budget(128).clamp(4 << 10, 512 << 10))
    }

    /// `eager_limit`, with "auto" resolved.
    pub fn eager_bytes(&self) -> u64 {
        self.eager_limit.unwrap_or_else(|| self.divide_budget(1024).min(16 << 10))
    }

    /// The most staging that one endpoint uses, inbound and outbound together.
    pub fn staging_bytes(&self) -> u64 {
        2 * self.chunk_bytes() * u64::from(self.chunks_ahead())
    }

    /// `chunks_in_flight`, with "auto" resolved.
    pub fn chunks_ahead(&self) -> u32 {
        self.chunks_in_flight.unwrap_or(4)
    }

    /// How RDMA would divide the budget on a node with no locked-memory limit.
    pub fn compute_rdma_sizing(&self) -> Result<Sizing, ConfigError> {
        Sizing::new(&self.to_verbs_settings(), self.budget_bytes(), None, self.engines)
            .map_err(|error| ConfigError(error.to_string()))
    }

    fn divide_budget(&self, divisor: u64) -> u64 {
        1 << (self.budget_bytes() / divisor).max(1).ilog2()
    }

    /// Refuses settings that are each allowed but conflict.
    pub fn check(&self) -> Result<(), ConfigError> {
        if self.staging_bytes() > self.budget_bytes() / 2 {
            return Err(ConfigError(format!(
                "one endpoint's staging, 2 x chunk_size {} x chunks_in_flight {} = {}, is more \
                 than half of memory_budget {}; lower one of them or raise the budget",
                format_exact_size(self.chunk_bytes()),
                self.chunks_ahead(),
                format_exact_size(self.staging_bytes()),
                ByteSize(self.budget_bytes()),
            )));
        }
        if !self.engine_cpus.is_empty() && self.engine_cpus.len() != self.engines {
            return Err(ConfigError(format!(
                "engine_cpus lists {} CPUs, but engines is {}; give each engine one",
                self.engine_cpus.len(),
                self.engines,
            )));
        }
        if self.transport != Transport::Tcp {
            self.compute_rdma_sizing()?;
        }
        Ok(())
    }

    /// The same settings, with each "auto" that depends only on the budget resolved.
    #[must_use]
    pub fn resolve_auto_values(&self) -> Self {
        let sizing = self.compute_rdma_sizing().ok();
        Self {
            registration_chunk_size: sizing.map(|sizing| sizing.chunk_bytes),
            memory_budget: Some(self.budget_bytes()),
            chunk_size: Some(self.chunk_bytes()),
            eager_limit: Some(self.eager_bytes()),
            ..self.clone()
        }
    }

    pub(crate) fn to_verbs_settings(&self) -> verbs::Settings {
        verbs::Settings {
            devices: self.devices.clone(),
            exclude_devices: self.exclude_devices.clone(),
            max_ports: self.max_ports,
            bulk_lanes: self.bulk_lanes,
            interfaces: self.rdma_interfaces.clone(),
            gid_index: self.gid_index,
            mtu: self.mtu,
            partition_key: self.partition_key,
            service_level: self.service_level,
            traffic_class: self.traffic_class,
            timeout: self.timeout,
            retry_count: self.retry_count,
            receive_queues: self.receive_queues.clone(),
            eager_rdma_threshold: self.eager_rdma_threshold,
            eager_rdma_slots: self.eager_rdma_slots,
            eager_rdma_peers: self.eager_rdma_peers,
            leave_pinned: self.leave_pinned,
            pipeline: self.pipeline,
            chunk_bytes: self.registration_chunk_size,
            chunks_in_flight: self.chunks_in_flight,
            cache_bytes: self.registration_cache_size,
            job_pinned_bytes: self.max_pinned_per_job,
        }
    }

    pub(crate) fn to_client_settings(&self) -> ClientSettings {
        ClientSettings {
            eager_limit: self.eager_bytes() as u32,
            chunk_size: self.chunk_bytes() as u32,
            chunks_in_flight: self.chunks_ahead(),
            fast_ring_threshold: self.fast_ring_threshold,
            fast_ring_slots: self.fast_ring_slots,
            fast_ring_peers: self.fast_ring_peers,
            unexpected_limit: self.unexpected_limit,
            region_limit: self.region_limit,
            has_region_quota: self.max_regions_per_job.or(self.max_regions_per_user).is_some(),
            direct_connections: self.direct_connections as u32,
            restart_timeout_ms: self.restart_timeout.as_millis() as u64,
        }
    }
}
