//! The safe, blocking interface.

mod batch;
mod collective;
mod connection;
mod endpoint;
mod job;
mod limits;
mod probe;
mod progress;
mod request;
mod stats;
mod vectored;
mod window;

pub(crate) use self::window::{build_atomic, get_previous_word};
pub use self::{
    batch::TransferRange,
    collective::Within,
    endpoint::Endpoint,
    job::{Job, Joining},
    limits::Limits,
    probe::Claimed,
    request::Request,
    window::{Window, Word},
};
