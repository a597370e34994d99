//! Collective operations over all ranks of a job or a group.
//!
//! Every collective starts with an `agreement` phase, which checks that all ranks made the same
//! call and reduces small data inline. For larger data, `select` chooses among the `shm` algorithms
//! within a node and the `p2p` algorithms.
//!
//! Each algorithm is a future over byte slices. The blocking API polls it to completion, and `queue`
//! stores it for nonblocking callers. Imports follow this order: `select`, `shm` and `p2p`,
//! `agreement`, `topology` and `operator`.

pub(crate) mod agreement;
pub(crate) mod group;
pub(crate) mod operator;
mod owned;
mod p2p;
pub(crate) mod queue;
pub(crate) mod select;
mod shm;
mod topology;

pub(crate) use self::queue::CollectiveQueue;
pub use self::{
    group::Group,
    operator::{BitAnd, BitOr, BitXor, Max, Min, Operator, Product, Sum},
    owned::Collective,
    queue::Running,
};
