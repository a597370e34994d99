//! The read-only view of the service. Status, metrics and the log's job summaries come from here.
//!
//! | File | Owns |
//! |---|---|
//! | `reporter` | Collecting the other components' state into a reply |
//! | `job`, `job_group`, `user_names` | One job's status, the parts of an MPI job, and users' names |
//! | `remote` | Finding and asking a job's other nodes |
//! | `links`, `rdma` | The health of trunks and rails; the adapters |

mod job;
mod job_group;
mod links;
mod rdma;
mod remote;
mod reporter;
mod user_names;

pub(crate) use self::reporter::StatusReporter;
