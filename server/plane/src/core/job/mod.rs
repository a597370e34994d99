//! Jobs: their memory, limits and counters, and the scheduler that shares a lane between them.

mod memory;
mod scheduler;
mod table;

pub use self::memory::{JobMemory, JobMemoryFactory, SegmentMemory};
pub(crate) use self::scheduler::{Scheduler, Selection};
pub(crate) use self::table::JobTable;
