//! Jobs and their endpoints on this node.
//!
//! | File | Owns |
//! |---|---|
//! | `admission` | Validation and quota checks of client requests |
//! | `recovery`, `reopen` | Restoring the jobs of a previous service |
//! | `registry` | The set of jobs, draining and eviction |
//! | `lifecycle` | One [`Job`]: every state transition of it and of its endpoints |
//! | `endpoint_table`, `area_pool`, `rank_state`, `memory` | The parts of a job's state |
//! | `index`, `liveness`, `process` | Lookup by name and token; detection of an endpoint's end |

mod admission;
mod area_pool;
mod endpoint_table;
mod index;
mod lifecycle;
mod liveness;
mod memory;
mod process;
mod rank_state;
mod recovery;
mod registry;
mod reopen;
mod spec;

pub(crate) use self::admission::{AdmissionController, HANDOFF_TIMEOUT};
pub(crate) use self::endpoint_table::{Endpoint, EndpointState};
pub(crate) use self::lifecycle::{Job, JobEvent, Session};
pub(crate) use self::rank_state::RankState;
pub(crate) use self::recovery::JobRecovery;
pub(crate) use self::registry::JobRegistry;
pub(crate) use self::reopen::reopen_job;
pub(crate) use self::spec::JobKey;
