//! Every setting, declared once with its help, its default and the values that it takes.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::Value;
use trunkline_proto::limits::{
    MAX_DIRECT_CONNECTIONS, MAX_EAGER_BYTES, MAX_ENGINES, MAX_FAST_RINGS, MAX_SLOTS, MEMORY_BYTES,
};
use trunkline_proto::shm::RING_CELLS;

use super::kind::{
    Boolean, FilePath, FromStrKind, Integer, KeywordOr, List, PowerOfTwo, Size, Table, TimeSpan,
    ValueKind,
};
use super::{Interfaces, KEY_NAME, LogFormat, LogLevel, SYSTEM_CONFIG, Transport};
use crate::transport::verbs::{self, ReceiveQueues};

/// The port on which services listen for each other, unless `peer_listen` names another.
pub const DEFAULT_PEER_PORT: u16 = 7470;
const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const TIB: u64 = 1 << 40;
const MINUTE: Duration = Duration::from_secs(60);
const TIMEOUT: TimeSpan = TimeSpan(Duration::from_millis(100)..=Duration::from_secs(7 * 24 * 3600));
const LISTEN: FromStrKind =
    FromStrKind("an IP address and a TCP port, such as \"10.0.0.1:7000\" or \"[::]:7000\"");
const INTERFACES: List<FromStrKind> = List(FromStrKind("a name such as \"ib*\" or a subnet"));
const DEVICES: List<FromStrKind> = List(FromStrKind("a name such as \"mlx5_0\" or \"mlx5_0:1\""));
const WEIGHT: Integer = Integer(1..=1000);
const COUNT: Integer = Integer(1..=1 << 20);

fn get_rdma_defaults() -> verbs::Settings {
    verbs::Settings::default()
}

/// One key of the file.
pub(super) struct Setting {
    pub section: &'static str,
    pub is_reloadable: bool,
    pub key: &'static str,
    pub help: &'static str,
    pub describe_allowed_values: fn() -> String,
    pub read: fn(&mut Config, &Value) -> Result<(), String>,
    pub write: fn(&Config) -> Value,
}

macro_rules! settings {
    ($($section:literal, is_reloadable: $is_reloadable:literal {
        $($(#[doc = $help:literal])+ $key:ident: $type:ty = $default:expr, $kind:expr;)+
    })+) => {
        /// A service's settings. Each field is the key of the same name.
        #[derive(Debug, Clone, PartialEq)]
        pub struct Config {
            $($($(#[doc = $help])+ pub $key: $type,)+)+
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($($key: $default,)+)+ }
            }
        }

        pub(super) static SETTINGS: &[Setting] = &[$($(Setting {
            section: $section,
            is_reloadable: $is_reloadable,
            key: stringify!($key),
            help: concat!($($help, "\n"),+),
            describe_allowed_values: || ValueKind::<$type>::describe_allowed_values(&$kind),
            read: |config, value| $kind.read(value).map(|value| config.$key = value),
            write: |config| $kind.write(&config.$key),
        },)+)+];
    };
}

settings! {
    "Service", is_reloadable: false {
        /// The Unix socket to which this node's programs connect. "auto" is in `/run/trunkline/` if
        /// the service may write there, and otherwise in the user's runtime directory.
        socket: Option<PathBuf> = None, KeywordOr("auto", FilePath);
        /// The threads that move data. Each trunk belongs to one of them.
        engines: usize = 1, Integer(1..=MAX_ENGINES as u32);
        /// The CPU for each engine, in order. If empty, engines run on the CPUs local to the
        /// fastest adapters that are up when the service starts.
        engine_cpus: Vec<usize> = Vec::new(), List(Integer(0..=1023));
        /// Where Prometheus finds `/metrics`.
        metrics_listen: Option<SocketAddr> = Some(([127, 0, 0, 1], 9470).into()), KeywordOr("off", LISTEN);
        /// Whether series have job and user labels for the superuser, the service's user and
        /// scrapers with the metrics token. Otherwise each series is the sum over all jobs.
        metrics_job_labels: bool = true, Boolean;
        /// Whether services other than the node's own may start, such as those of `trunkline run`.
        /// Each reads this from `/etc/trunkline/trunkline.toml` when it starts.
        private_services: bool = true, Boolean;
        /// How log lines are written to standard error.
        log_format: LogFormat = LogFormat::Text, FromStrKind("\"text\" or \"json\"");
    }
    "Other nodes", is_reloadable: false {
        /// The cluster key, from `trunkline keygen`; by default `cluster.key` beside the
        /// configuration file. Without it the service opens no peer port and serves one node.
        key_file: PathBuf = Path::new(SYSTEM_CONFIG).with_file_name(KEY_NAME), FilePath;
        /// Where other nodes' services connect. `[::]` is every IPv4 and IPv6 address.
        peer_listen: SocketAddr = (Ipv6Addr::UNSPECIFIED, DEFAULT_PEER_PORT).into(), LISTEN;
        /// The transport of trunks. "auto" uses RDMA to each node where it works, and otherwise
        /// TCP.
        transport: Transport = Transport::Auto, FromStrKind("\"auto\", \"rdma\" or \"tcp\"");
        /// The only addresses that are advertised to other nodes, in order of preference. If empty,
        /// fast interfaces come first and container bridges last.
        interfaces: Vec<Interfaces> = Vec::new(), INTERFACES;
        /// Addresses that are never advertised to other nodes.
        exclude_interfaces: Vec<Interfaces> = Vec::new(), INTERFACES;
        /// The addresses that are advertised instead of this node's own, such as the outer address
        /// of a NAT that forwards to `peer_listen`.
        advertise_addresses: Vec<IpAddr> = Vec::new(), List(FromStrKind("an IP address"));
        /// The TCP port that is advertised to other nodes. "auto" is that of `peer_listen`.
        advertise_port: Option<u16> = None, KeywordOr("auto", Integer(1..=0xffff));
        /// How long a node may be unreachable before the operations that need it fail.
        link_timeout: Duration = MINUTE, TIMEOUT;
        /// How long a ranked job waits for its missing ranks.
        join_timeout: Duration = 5 * MINUTE, TIMEOUT;
        /// How many trunks stay connected. Beyond this, idle ones are disconnected, and reconnected
        /// on demand.
        max_trunks: usize = 4096, COUNT;
        /// How long an unused trunk stays connected.
        trunk_idle_timeout: Duration = 60 * MINUTE, TIMEOUT;
        /// Whether a busy trunk is shared between jobs by weighted round robin. Turn it off only to
        /// measure the benefit: trunks are then first in, first out.
        fair_turns: bool = true, Boolean;
    }
    "Memory", is_reloadable: false {
        /// The limit on the service's buffer pools and on all pinned memory, which are allocated on
        /// demand. "auto" is 2% of the node's memory, and at least 64 MiB.
        memory_budget: Option<u64> = None, KeywordOr("auto", Size(MIB..=TIB));
        /// The size of the chunks in which large messages are staged and transferred. "auto" is 512
        /// KiB, or less under a small `memory_budget`.
        chunk_size: Option<u64> = None, KeywordOr("auto", PowerOfTwo(Size(4 * KIB..=2 * MIB)));
        /// The chunks that a trunk writes ahead, for all messages together; "auto" is 4. An
        /// endpoint's staging for each direction is `chunk_size` x `chunks_in_flight` of its own
        /// memory, and the messages of one peer use at most three quarters of that. Both grow up to
        /// sixteenfold with many rails, or on a link with a large bandwidth-delay product.
        chunks_in_flight: Option<u32> = None, KeywordOr("auto", Integer(1..=32));
        /// The classes of RDMA receive buffers, in Open MPI's syntax: `S` or `X` for an SRQ, `P`
        /// for a queue per trunk, then size and count. The counts shrink to fit the budget.
        receive_queues: ReceiveQueues = get_rdma_defaults().receive_queues,
            FromStrKind("classes such as \"S,4096,1024:S,65536,512\"");
        /// The size limit of the registration cache. "auto" is the part of `memory_budget` that the
        /// buffer pools do not need.
        registration_cache_size: Option<u64> = None, KeywordOr("auto", Size(256 * KIB..=TIB));
        /// How much memory is registered at a time. "auto" is 512 KiB: less in a small cache, and up
        /// to 2 MiB in one of several GiB.
        registration_chunk_size: Option<u64> = None,
            KeywordOr("auto", PowerOfTwo(Size(64 * KIB..=2 * MIB)));
        /// Whether memory stays registered after its transfer, until the cache evicts it.
        leave_pinned: bool = get_rdma_defaults().leave_pinned, Boolean;
        /// Whether the next chunks are registered while the previous one is in flight.
        pipeline: bool = get_rdma_defaults().pipeline, Boolean;
    }
    "RDMA", is_reloadable: false {
        /// The only adapters or adapter ports to use. If empty, all that are up, except much slower ones.
        devices: Vec<String> = Vec::new(), DEVICES;
        /// Adapters or adapter ports never to use.
        exclude_devices: Vec<String> = Vec::new(), DEVICES;
        /// The maximum number of adapter ports over which one trunk stripes bulk data.
        max_ports: usize = get_rdma_defaults().max_ports, Integer(1..=16);
        /// The queue pairs for bulk data on each pair of adapter ports. Several spread it over the
        /// members of a bond, or over equal routes. "auto" is one for each member of a bond.
        bulk_lanes: Option<u32> = None, KeywordOr("auto", Integer(1..=8));
        /// The only interfaces or subnets whose addresses RoCE uses, such as a lossless VLAN.
        rdma_interfaces: Vec<Interfaces> = Vec::new(), INTERFACES;
        /// The index in the GID table. "auto" prefers routable RoCE v2.
        gid_index: Option<u8> = None, KeywordOr("auto", Integer(0..=255));
        /// An upper limit on the path MTU. "auto" is the lower MTU of the two adapter ports.
        mtu: Option<u32> = None, KeywordOr("auto", PowerOfTwo(Integer(256..=4096)));
        /// The InfiniBand P_Key, such as `0x8001`. "auto" is the first that both adapter ports
        /// have, preferably with full membership.
        partition_key: Option<u16> = None, KeywordOr("auto", Integer(1..=0xffff));
        /// The service level of every queue pair.
        service_level: u8 = get_rdma_defaults().service_level, Integer(0..=15);
        /// The traffic class of every queue pair: on RoCE, DSCP times four.
        traffic_class: u8 = get_rdma_defaults().traffic_class, Integer(0..=255);
        /// The queue pairs' local ACK timeout: a packet is retransmitted after 4.096 us times two
        /// to this power.
        timeout: u8 = get_rdma_defaults().timeout, Integer(1..=31);
        /// How many times a packet is retransmitted before its queue pair fails and is replaced.
        retry_count: u8 = get_rdma_defaults().retry_count, Integer(0..=7);
        /// The number of small frames after which a trunk gets an eager RDMA ring.
        eager_rdma_threshold: u32 = get_rdma_defaults().eager_rdma_threshold, Integer(0..=1 << 20);
        /// The number of slots in an eager RDMA ring.
        eager_rdma_slots: u32 = get_rdma_defaults().eager_rdma_slots, Integer(2..=1024);
        /// How many trunks of each engine may have an eager RDMA ring at a time. 0 turns eager RDMA
        /// off.
        eager_rdma_peers: u32 = get_rdma_defaults().eager_rdma_peers, Integer(0..=1024);
    }
    "Endpoints", is_reloadable: false {
        /// The longest message that is sent without waiting for its receive. Between nodes, a
        /// message of up to six times this size does not wait either while the flow has space.
        /// "auto" is 16 KiB, or less under a small `memory_budget`.
        eager_limit: Option<u64> = None, KeywordOr("auto", Size(0..=MAX_EAGER_BYTES as u64));
        /// The number of messages after which a sender on the same node gets its own fast ring.
        fast_ring_threshold: u32 = 16, COUNT;
        /// The number of slots in a fast ring.
        fast_ring_slots: u32 = 256, PowerOfTwo(Integer(4..=RING_CELLS));
        /// How many senders may have a fast ring to one endpoint. 0 turns fast rings off.
        fast_ring_peers: u32 = 8, Integer(0..=MAX_FAST_RINGS as u32);
        /// The total size of unexpected messages that an endpoint buffers before its senders must
        /// wait.
        unexpected_limit: u64 = 16 * MIB, Size(64 * KIB..=TIB);
        /// How long endpoints wait for their node's service to restart after it has exited.
        restart_timeout: Duration = MINUTE, TIMEOUT;
    }
    "Quotas and shares", is_reloadable: true {
        /// The maximum number of endpoints of one job on this node.
        max_endpoints_per_job: usize = MAX_SLOTS as usize, Integer(1..=MAX_SLOTS);
        /// The maximum number of endpoints of one user on this node.
        max_endpoints_per_user: usize = 8192, COUNT;
        /// The maximum number of jobs of one user on this node.
        max_jobs_per_user: usize = 1024, COUNT;
        /// The maximum number of names that one user has published on this node.
        max_names_per_user: usize = 4096, COUNT;
        /// The maximum number of gRPC calls that one user may make in a second.
        max_requests_per_second: u32 = 20_000, COUNT;
        /// The total size of the regions that one endpoint may allocate. Its own process is charged
        /// for them.
        region_limit: u64 = TIB, Size(0..=MEMORY_BYTES / 2);
        /// The total size of one job's regions on this node. An endpoint that attaches while this
        /// and `max_regions_per_user` are both "off" is never counted; any other asks the service
        /// before each new region.
        max_regions_per_job: Option<u64> = None, KeywordOr("off", Size(0..=1024 * TIB));
        /// The same for all jobs of one user.
        max_regions_per_user: Option<u64> = None, KeywordOr("off", Size(0..=1024 * TIB));
        /// The total size of one job's staging on this node. Each endpoint counts with its maximum
        /// staging, from when it attaches.
        max_staging_per_job: Option<u64> = None, KeywordOr("off", Size(0..=TIB));
        /// The same for all jobs of one user.
        max_staging_per_user: Option<u64> = None, KeywordOr("off", Size(0..=TIB));
        /// How much of the registration cache one job may hold, for regions and staging together.
        /// With "auto", jobs share the whole cache fairly.
        max_pinned_per_job: Option<u64> = None, KeywordOr("auto", Size(256 * KIB..=TIB));
        /// The same for all jobs of one user.
        max_pinned_per_user: Option<u64> = None, KeywordOr("auto", Size(256 * KIB..=TIB));
        /// The maximum number of direct connections of one endpoint: TCP sockets to its busiest
        /// peers on other nodes, which bypass the services. 0 turns them off. They are never used
        /// where a trunk is on RDMA.
        direct_connections: usize = 16, Integer(0..=MAX_DIRECT_CONNECTIONS as u32);
        /// The maximum number of direct connections of all endpoints on this node.
        max_direct_connections: usize = 1024, Integer(0..=1 << 20);
        /// The bytes per second that one job may send to other nodes.
        job_rate_limit: Option<u64> = None, KeywordOr("off", Size(KIB..=TIB));
        /// The scheduling weight of each of a user's jobs on a busy trunk, such as `{ 1000 = 3 }`.
        /// The default weight is 1.
        user_weights: BTreeMap<u32, u32> = BTreeMap::new(), Table("user id", WEIGHT);
        /// The weight of one user's jobs of one name, such as `{ "1000/solver" = 3 }`. It overrides
        /// `user_weights`. A name without a user id applies to the superuser and the service's
        /// user.
        job_weights: BTreeMap<String, u32> = BTreeMap::new(), Table("user id and job name", WEIGHT);
    }
    "Logging", is_reloadable: true {
        /// The least severe lines that are logged.
        log_level: LogLevel = LogLevel::Info,
            FromStrKind("\"off\", \"error\", \"warn\", \"info\" or \"debug\"");
    }
}
