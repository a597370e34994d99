//! Operations on borrowed slices. Each interface here keeps the borrow until its operations are
//! complete, which is what makes passing the slices to the driver sound.
#![allow(unsafe_code)]

mod batch;
mod blocking;
mod scope;

pub use self::scope::{Scope, Ticket};
pub(crate) use self::{
    batch::{
        Batch, export_slice, poll_with, read_peer_bytes, share_output, share_slice, with_driver,
    },
    blocking::{receive_slice, send_slice},
};
