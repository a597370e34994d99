//! What every component knows about this service: its identity, settings and sockets.

mod context;
mod heap;
mod identity;
mod sockets;
mod validation;

pub(crate) use self::context::NodeContext;
pub(crate) use self::identity::{NodeIdentity, compute_node_id, get_host_name};
pub(crate) use self::sockets::{SocketLock, accept_with_retry, get_default_socket};
pub(crate) use self::validation::{HostAndPort, check_name, check_version, parse_address};
