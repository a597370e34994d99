//! Opens the RDMA adapters at start-up, or records why the service uses none.

use std::sync::Arc;

use crate::config::{Config, Transport};
use crate::transport::verbs::{self, Adapters, Verbs};

pub(crate) struct RdmaResources {
    /// The error is why the service uses no RDMA.
    pub adapters: Result<Arc<Adapters>, String>,
    /// One for each engine, or none.
    pub transports: Vec<Verbs>,
}

/// Fails only if `config.transport` requires RDMA.
pub(crate) fn open_adapters(
    config: &Config,
    has_peer_port: bool,
) -> Result<RdmaResources, verbs::Error> {
    let open_adapters_once = || {
        let (adapters, transports) =
            Adapters::open(&config.to_verbs_settings(), config.budget_bytes(), config.engines)?;
        if config.transport == Transport::Rdma && !adapters.has_devices() {
            adapters.health()?;
        }
        Ok((adapters, transports))
    };
    let build_tcp_only_resources =
        |reason| Ok(RdmaResources { adapters: Err(reason), transports: Vec::new() });
    let reason = match config.transport {
        Transport::Auto | Transport::Tcp if !has_peer_port => format!(
            "there is no cluster key at {}, so this node runs standalone",
            config.key_file.display()
        ),
        Transport::Tcp => "transport is \"tcp\"".into(),
        Transport::Auto | Transport::Rdma => match open_adapters_once() {
            Ok((adapters, transports)) => {
                return Ok(RdmaResources { adapters: Ok(adapters), transports });
            }
            Err(error) if config.transport == Transport::Rdma => return Err(error),
            Err(error @ (verbs::Error::NoAdapter | verbs::Error::NoLibrary(_))) => {
                error.to_string()
            }
            Err(error) => {
                tracing::warn!("using TCP, because {error}");
                return build_tcp_only_resources(error.to_string());
            }
        },
    };
    tracing::info!("not using RDMA: {reason}");
    build_tcp_only_resources(reason)
}
