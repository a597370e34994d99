//! How the nodes of a ranked job find each other, and later learn of failures and ends.
//!
//! Each node sends its complete state to the job's root in a `NodeReport` whenever that changes,
//! and periodically as a heartbeat. The root replies with the complete `BootstrapStatus`, and
//! pushes important changes to the other nodes. Both messages are idempotent, so either side may
//! restart, and no connection stays open.

mod coordinator;
mod reporter;
mod root_state;

pub(crate) use self::coordinator::BootstrapCoordinator;
pub(crate) use self::reporter::BootstrapReporter;
