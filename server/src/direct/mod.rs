//! Direct connections: TCP sockets that the service connects for a busy pair of endpoints, and
//! passes to them. It keeps a descriptor for each, by which it counts its bytes and can reset it.
//!
//! | File | Owns |
//! |---|---|
//! | `broker` | Requests, the `OpenDirect` call, and revocation |
//! | `table` | The connections and sessions, the limits and eviction; no I/O |
//! | `socket` | The system calls on a socket that an endpoint holds too |

mod broker;
mod socket;
mod table;

pub(crate) use self::broker::{DirectBroker, SessionGuard};
pub(crate) use self::table::{DirectCounts, DirectTraffic};
