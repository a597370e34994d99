//! The Trunkline service: one on each node, shared by all of its jobs.
//!
//! ```
//! let service = trunkline_server::Service::private()?;
//! assert!(service.socket().exists());
//! # Ok::<(), trunkline_server::StartError>(())
//! ```
//!
//! This crate is the control plane, which runs on one thread; `trunkline-plane` moves the data.
//! A module imports only from the rows below its own, and reports upward through events.
//!
//! | Module | Owns |
//! |---|---|
//! | `control_plane` | `Service` and its thread; construction of the components, and event dispatch |
//! | `metrics` | The Prometheus endpoint |
//! | `rpc` | The `Node` and `Peer` gRPC servers, the descriptor hand-off and the session sockets |
//! | `status` | `StatusReporter`, a read-only view of everything below |
//! | `bootstrap` | `BootstrapCoordinator` (a ranked job's root) and `BootstrapReporter` (each node) |
//! | `direct` | `DirectBroker`: the direct connections between endpoints |
//! | `job`, `connection` | `JobRegistry` and `AdmissionController`; `ConnectionManager` and `Dialer` |
//! | `engine_pool`, `name_registry` | `EnginePool` and the RDMA adapters; `NameRegistry` |
//! | `node` | `NodeContext`: identity, current settings and log rate limits |
//! | `config`, `journal`, `limits` | Settings; the restart journal; per-user quotas and budgets |

mod bootstrap;
pub mod config;
mod connection;
mod control_plane;
mod counters;
mod credentials;
mod direct;
mod engine_pool;
mod job;
mod journal;
mod key;
mod limits;
#[cfg(test)]
mod manual;
mod metrics;
mod name_registry;
mod node;
mod rank_set;
mod rpc;
mod status;
mod text;

pub use trunkline_plane::{core, engine, transport};

pub use self::config::Config;
pub use self::connection::KEY_MISMATCH_REASON;
#[cfg(fuzzing)]
pub use self::control_plane::fuzz;
pub use self::control_plane::{Service, StartError};
pub use self::key::ClusterKey;
pub use self::rank_set::format_rank_list;
pub use self::rpc::{LinkTestEndpoint, OpenLinkTest};
