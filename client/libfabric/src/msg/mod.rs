//! Two-sided transfers: the calls of `fi_msg(3)` and `fi_tagged(3)`.

mod recv;
mod send;

pub use self::recv::{RecvRequest, post_recv};
pub use self::send::{SendRequest, inject_message, post_send};
