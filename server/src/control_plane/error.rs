//! The error of starting a service.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

use crate::config::{ConfigError, SYSTEM_CONFIG};
use crate::transport::verbs;

/// Why a service did not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum StartError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("cannot listen on {address}: {error}")]
    Listen { address: String, error: io::Error },
    #[error("cannot use the cluster key {}: {error}", .path.display())]
    Key { path: PathBuf, error: io::Error },
    #[error("cannot read the journal {}: {error}; removing it ends the jobs that it lists", .path.display())]
    Journal { path: PathBuf, error: io::Error },
    #[error(
        "cannot serve {}: {SYSTEM_CONFIG} sets private_services = false; use the node's service at {}",
        .socket.display(),
        .node_socket.display()
    )]
    PrivateService { socket: PathBuf, node_socket: PathBuf },
    #[error("transport is \"rdma\", but {0}")]
    Rdma(verbs::Error),
    #[error("cannot start the service's threads: {0}")]
    Threads(io::Error),
}

impl StartError {
    pub(crate) fn from_listen_error(address: impl Display) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Listen { address: address.to_string(), error }
    }
}
