//! The health of this node's trunks, and of its *rails*: the adapter ports and network interfaces
//! that they use.
//!
//! | File | Owns |
//! |---|---|
//! | `monitor` | Sampling the engines and the kernel, and logging changes |
//! | `history` | One trunk's or rail's counters over the last minute |
//! | `port_counters` | The meaning of each driver's counters |

mod history;
mod monitor;
mod port_counters;

pub(super) use self::monitor::LinkMonitor;
