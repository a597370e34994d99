//! Divides the memory budget between everything that the transport pins.
//!
//! The pools of all adapters, with the providers' own queues, may take half. One adapter's buffers
//! may take three quarters of that (five eighths of it for receiving, a quarter for sending and an
//! eighth for rings). The registration cache gets what the pools leave. These are caps: memory is
//! taken as traffic needs it.

use bytesize::ByteSize;

use super::Settings;
use super::classes::{Class, MAX_BUFFER_BYTES};

/// The sizes of send buffers.
pub const SEND_BUFFER_BYTES: [u32; 2] = [4096, MAX_BUFFER_BYTES];
/// The size of a slot of an eager RDMA ring.
pub const SLOT_BYTES: usize = 512;
/// With its headers, a request of this size fills four 64-byte blocks on common adapters.
pub const INLINE_BYTES: u32 = 220;
/// The largest MTU, and so the size of the zeros that a probe reads.
pub const PROBE_PACKET_BYTES: usize = 4096;
/// The size of the buffer that an adapter's probes read into.
pub const PROBE_READ_BYTES: usize = 7 * PROBE_PACKET_BYTES;
/// The cache leaves this much free, so that pools can grow before it has shrunk.
const POOL_HEADROOM_BYTES: u64 = 24 << 20;
/// Chunks grow beyond the default size if the cache would have more than this many.
const MAX_DEFAULT_CHUNK_COUNT: u64 = 4096;

const MIN_BUFFERS: u32 = 4;
const MAX_SEND_BYTES: u64 = 8 << 20;
const MIN_CHUNK_BYTES: u64 = 64 << 10;
const DEFAULT_CHUNK_BYTES: u64 = 512 << 10;
/// Clients free memory in units of this size, so a chunk is never partially freed.
pub const MAX_CHUNK_BYTES: u64 = trunkline_proto::shm::HUGE_PAGE_BYTES as u64;
const DEFAULT_CHUNKS_IN_FLIGHT: u32 = 4;
/// Half of a cache is kept for sources, and one write may read two chunks.
pub const MIN_CHUNKS: u64 = 4;

/// Memory is pinned in whole pages.
pub fn round_to_pages(bytes: u64) -> u64 {
    bytes.next_multiple_of(rustix::param::page_size() as u64)
}

/// What an adapter that is in use pins for probes.
pub fn get_probe_bytes() -> u64 {
    round_to_pages(PROBE_PACKET_BYTES as u64) + round_to_pages(PROBE_READ_BYTES as u64)
}

/// An inconsistency between the settings and the memory limits.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SizingError {
    #[error(
        "the locked-memory limit (RLIMIT_MEMLOCK, `ulimit -l`) is {}, but RDMA needs {requirement}, and \
         an eighth of the limit for its queues; set LimitMEMLOCK=infinity in the service's systemd unit", ByteSize(*.limit)
    )]
    LockedLimit { limit: u64, requirement: String },
    #[error("memory_budget leaves RDMA {}, but it needs {requirement}; raise it", ByteSize(*.budget))]
    Budget { budget: u64, requirement: String },
    #[error("the chunk size is {0} bytes, but must be a power of two from 64 KiB to 2 MiB")]
    Chunk(u64),
    #[error(
        "{cache_name} is {} for each engine, but needs 2 directions x {in_flight} chunks in flight x {} \
         = {}", ByteSize(*.bytes), ByteSize(*.chunk), ByteSize(2 * .in_flight * .chunk)
    )]
    Cache { cache_name: &'static str, bytes: u64, in_flight: u64, chunk: u64 },
}

/// The caps of one engine. Those of buffers hold for each adapter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sizing {
    /// The budget, or the locked-memory limit if that is lower, for all engines together.
    pub total_bytes: u64,
    /// This engine's part of that.
    pub engine_bytes: u64,
    /// The cap of the pools and the providers' queues, over all adapters.
    pub pool_bytes: u64,
    /// The receive classes, with the counts that fit.
    pub classes: Vec<Class>,
    /// The cap of all receive buffers, shared and per trunk.
    pub receive_bytes: u64,
    /// The maximum number of send buffers of each size.
    pub send_buffers: [u32; 2],
    /// The maximum number of eager RDMA rings.
    pub rings: u32,
    /// The size of a ring.
    pub ring_bytes: u64,
    /// The cap of the registration cache, before the pools have grown.
    pub cache_bytes: u64,
    /// The maximum bytes of that cache that one job may hold.
    pub job_cache_bytes: u64,
    /// How much is registered at a time.
    pub chunk_bytes: u64,
    /// The maximum number of inbound chunks in flight on one trunk.
    pub chunks_in_flight: u32,
}

impl Sizing {
    /// The caps of each of `engines`.
    pub fn new(
        settings: &Settings,
        budget_bytes: u64,
        locked_limit: Option<u64>,
        engines: usize,
    ) -> Result<Self, SizingError> {
        let engines = engines as u64;
        // A provider may pin more than is estimated for its queues, so an eighth is left for that.
        let limit = locked_limit.unwrap_or(u64::MAX);
        let total_bytes = budget_bytes.min(limit - limit / 8);
        let probe_bytes = get_probe_bytes();
        let engine_budget = total_bytes.saturating_sub(probe_bytes) / engines;
        let configured_cache_bytes = settings.cache_bytes.map(|bytes| bytes / engines);
        let pool_share =
            engine_budget.saturating_sub(configured_cache_bytes.unwrap_or(engine_budget / 2));
        let pools = pool_share / 4 * 3;

        let (classes, receive_bytes) =
            scale_classes(settings.receive_queues.classes(), pools / 8 * 5);
        let send_share = (pools / 4).min(MAX_SEND_BYTES);
        let send_buffers = [(send_share / 4, 0), (send_share / 4 * 3, 1)]
            .map(|(bytes, size)| (bytes as u32 / SEND_BUFFER_BYTES[size]).max(MIN_BUFFERS));
        let ring_bytes = round_to_pages(u64::from(settings.eager_rdma_slots) * SLOT_BYTES as u64);
        let rings = (pools / 8 / ring_bytes).min(settings.eager_rdma_peers.into());
        let pools = receive_bytes + sum_send_bytes(send_buffers) + rings * ring_bytes;

        let min_chunks = MIN_CHUNKS.max(2 * u64::from(settings.chunks_in_flight.unwrap_or(0)));
        let min_cache_bytes = min_chunks * settings.chunk_bytes.unwrap_or(MIN_CHUNK_BYTES);
        let required_cache_bytes = configured_cache_bytes.unwrap_or(min_cache_bytes);
        if pools.saturating_add(required_cache_bytes) > engine_budget {
            let cache_bytes = required_cache_bytes;
            let required_bytes =
                engines.saturating_mul(pools.saturating_add(cache_bytes)) + probe_bytes;
            let [required_bytes, pools, cache, probe] =
                [required_bytes, pools, cache_bytes, probe_bytes].map(ByteSize);
            let requirement = format!(
                "at least {required_bytes}: {engines} x ({pools} of buffers + {cache} of registration \
                 cache) + {probe}"
            );
            return Err(if total_bytes < budget_bytes {
                SizingError::LockedLimit { limit, requirement }
            } else {
                SizingError::Budget { budget: budget_bytes, requirement }
            });
        }

        let pool_bytes = pool_share.clamp(pools, engine_budget - required_cache_bytes);
        let cache_bytes =
            configured_cache_bytes.unwrap_or(engine_budget - pool_bytes.min(POOL_HEADROOM_BYTES));
        let job_cache_bytes =
            settings.job_pinned_bytes.map_or(cache_bytes, |set| cache_bytes.min(set / engines));
        let max_chunk_bytes = 1 << (job_cache_bytes / min_chunks.max(16)).max(1).ilog2();
        let default_chunk_bytes = (1u64 << (cache_bytes / MAX_DEFAULT_CHUNK_COUNT).max(1).ilog2())
            .clamp(DEFAULT_CHUNK_BYTES, MAX_CHUNK_BYTES);
        let chunk_bytes = settings
            .chunk_bytes
            .unwrap_or(default_chunk_bytes.min(max_chunk_bytes).max(MIN_CHUNK_BYTES));
        if !chunk_bytes.is_power_of_two()
            || !(MIN_CHUNK_BYTES..=MAX_CHUNK_BYTES).contains(&chunk_bytes)
        {
            return Err(SizingError::Chunk(chunk_bytes));
        }
        for (cache_name, bytes) in
            [("the registration cache", cache_bytes), ("a job's pinned memory", job_cache_bytes)]
        {
            if bytes < min_chunks * chunk_bytes {
                let in_flight = min_chunks / 2;
                return Err(SizingError::Cache {
                    cache_name,
                    bytes,
                    in_flight,
                    chunk: chunk_bytes,
                });
            }
        }
        let in_flight = settings.chunks_in_flight.unwrap_or(DEFAULT_CHUNKS_IN_FLIGHT);
        Ok(Self {
            total_bytes,
            engine_bytes: engine_budget,
            pool_bytes,
            classes,
            receive_bytes,
            send_buffers,
            rings: rings as u32,
            ring_bytes,
            cache_bytes,
            job_cache_bytes,
            chunk_bytes,
            chunks_in_flight: if settings.pipeline { in_flight } else { 1 },
        })
    }

    /// The cap of the registration cache while the pools hold `used_pool_bytes`.
    pub fn get_cache_limit(&self, used_pool_bytes: u64) -> u64 {
        let pool_bytes = self.pool_bytes.min(used_pool_bytes + POOL_HEADROOM_BYTES);
        self.cache_bytes.min(self.engine_bytes - pool_bytes)
    }

    /// The cap of all send buffers.
    pub fn send_bytes(&self) -> u64 {
        sum_send_bytes(self.send_buffers)
    }
}

fn sum_send_bytes(buffers: [u32; 2]) -> u64 {
    buffers.iter().zip(SEND_BUFFER_BYTES).map(|(&count, size)| u64::from(count * size)).sum()
}

/// Scales the classes' buffer counts to `available_bytes`. Also returns their limit in bytes.
fn scale_classes(requested_classes: &[Class], available_bytes: u64) -> (Vec<Class>, u64) {
    /// Per-trunk classes are sized so that this many trunks fit.
    const TRUNKS: u64 = 16;
    let weight = |class: &Class| if class.is_shared { 1 } else { TRUNKS };
    let requested_bytes: u64 =
        requested_classes.iter().map(|class| class.bytes() * weight(class)).sum();
    let scale_class = |class: &Class| {
        let buffers =
            u128::from(class.buffers) * u128::from(available_bytes) / u128::from(requested_bytes);
        let buffers = buffers.max(MIN_BUFFERS.into()).min(class.buffers.into()) as u32;
        Class { buffers, ..*class }
    };
    let classes: Vec<_> = requested_classes.iter().map(scale_class).collect();
    let trunk_bytes: u64 = classes.iter().map(Class::pinned_bytes).sum();
    let is_all_shared = classes.iter().all(|class| class.is_shared);
    (
        classes,
        if is_all_shared {
            trunk_bytes
        } else {
            available_bytes.max(trunk_bytes + round_to_pages(1))
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn get_max_pinned_bytes(sizing: &Sizing, engines: u64) -> u64 {
        let rings = u64::from(sizing.rings) * sizing.ring_bytes;
        assert!(sizing.receive_bytes + sizing.send_bytes() + rings <= sizing.pool_bytes);
        let cache_bytes = sizing.get_cache_limit(sizing.pool_bytes);
        assert!(cache_bytes >= MIN_CHUNKS * sizing.chunk_bytes);
        engines * (sizing.pool_bytes + cache_bytes) + get_probe_bytes()
    }

    #[test]
    fn minimum_default_budget_fits_default_classes() {
        let sizing = Sizing::new(&Settings::default(), 64 * MIB, None, 1).unwrap();
        assert_eq!(sizing.classes, Settings::default().receive_queues.classes());
        assert_eq!((sizing.rings, sizing.chunk_bytes), (16, DEFAULT_CHUNK_BYTES));
        assert!(sizing.cache_bytes > 32 * MIB);
    }

    #[test]
    fn large_cache_has_larger_chunks() {
        let get_chunk_bytes =
            |budget| Sizing::new(&Settings::default(), budget, None, 1).unwrap().chunk_bytes;
        assert_eq!([1, 5, 40].map(|it| get_chunk_bytes(it << 30)), [MIB / 2, MIB, 2 * MIB]);
    }

    #[test]
    fn pools_shrink_to_a_locked_memory_limit_of_eight_mebibytes() {
        let sizing = Sizing::new(&Settings::default(), 1024 * MIB, Some(8 * MIB), 1).unwrap();
        assert!(get_max_pinned_bytes(&sizing, 1) <= 8 * MIB);
        assert!(sizing.classes[0].buffers > 100 && sizing.chunk_bytes < DEFAULT_CHUNK_BYTES);
    }

    #[test]
    fn memlock_error_names_limit_requirement_and_fix() {
        let error = Sizing::new(&Settings::default(), 64 * MIB, Some(64 << 10), 1).unwrap_err();
        for part in ["RLIMIT_MEMLOCK", "is 64.0 KiB", "at least 832.0 KiB", "LimitMEMLOCK="] {
            assert!(error.to_string().contains(part), "{error}");
        }
    }

    #[test]
    fn oversized_settings_error_shows_calculation() {
        let get_error =
            |settings| Sizing::new(&settings, 64 * MIB, None, 1).unwrap_err().to_string();
        let cache = |bytes| Settings { cache_bytes: Some(bytes), ..Settings::default() };
        assert!(get_error(cache(64 * MIB)).contains("of buffers + 64.0 MiB of registration cache"));
        let oversized_settings =
            Settings { chunks_in_flight: Some(8), chunk_bytes: Some(MIB), ..cache(4 * MIB) };
        assert!(get_error(oversized_settings).contains("8 chunks in flight x 1.0 MiB = 16.0 MiB"));
        let unaligned_settings = Settings { chunk_bytes: Some(100_000), ..Settings::default() };
        assert!(get_error(unaligned_settings).contains("power of two"));
    }

    proptest::proptest! {
        #[test]
        fn limits_never_exceed_budget(
            budget in (16..36u32, 0..1000u64),
            engines in 1..=8u64,
            queues in "([SP],[1-9][0-9]{2,3},[1-9][0-9]{0,3}:){0,3}[SP],65536,[1-9][0-9]{0,3}",
        ) {
            let budget = (1 << budget.0) * (1000 + budget.1) / 1000;
            let settings = Settings { receive_queues: queues.parse().unwrap(), ..Settings::default() };
            match Sizing::new(&settings, budget, None, engines as _) {
                Ok(sizing) => assert!(get_max_pinned_bytes(&sizing, engines) <= budget),
                Err(error) => assert!(budget < engines * 2 * MIB, "{error}"),
            }
        }
    }
}
