//! The node's setting `private_services`, which applies to every service but the node's own.

use std::path::{Path, PathBuf};

use trunkline_proto::socket::SYSTEM_SOCKET;

use super::error::StartError;
use crate::config::{Config, SYSTEM_CONFIG};

/// Fails if the node's settings forbid a service at `socket`. Settings that cannot be read forbid
/// nothing, so that a user's own release still runs on a node that has another.
pub(super) fn check_socket_allowed(socket: &Path) -> Result<(), StartError> {
    let Ok(Config { private_services: false, socket: node_socket, .. }) =
        Config::load(SYSTEM_CONFIG.as_ref())
    else {
        return Ok(());
    };
    let node_socket = node_socket.unwrap_or_else(|| PathBuf::from(SYSTEM_SOCKET));
    if socket == node_socket {
        return Ok(());
    }
    Err(StartError::PrivateService { socket: socket.into(), node_socket })
}
