//! Bulk transfers on one connection. The target pins its memory one chunk at a time and grants each
//! chunk to the source, which writes it.

mod io;
mod source;
mod target;

pub(crate) use self::io::{BulkEvent, BulkIo, SendStatus};
pub(crate) use self::source::{BulkSource, ChunkWrite};
pub(crate) use self::target::{BulkTarget, PullOrigin, PullRequest};
