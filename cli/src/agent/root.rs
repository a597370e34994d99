//! Finds the address at which this node's service reaches the service of the job's root.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use tokio::task::JoinSet;
use trunkline::launcher::is_local_address;
use trunkline_proto::grpc::ResolveRequest;

use crate::protocol::messages::ServiceSummary;
use crate::service_client;

/// The delay before the next address is tried in parallel.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// Attempts are repeated for this long, and at least once, in case a service is restarting.
const RETRY_DURATION: Duration = Duration::from_secs(3);
/// No endpoint has this name, so a service that answers says `NOT_FOUND`.
const PROBE_NAME: &str = "trunkline run: root probe";

/// The first of `root`'s addresses at which a service with this node's cluster key answers.
pub async fn find_root_address(
    socket: &Path,
    own_service: &ServiceSummary,
    root: &ServiceSummary,
) -> anyhow::Result<SocketAddr> {
    // Container bridges often have the same address on every node.
    let leads_to_own_service = |address: &SocketAddr| {
        own_service.peer_addresses.iter().any(|own_address| {
            own_address == address
                || own_address.port() == address.port() && is_local_address(address.ip())
        })
    };
    let mut addresses = root.peer_addresses.clone();
    addresses.retain(|address| !leads_to_own_service(address));
    ensure!(
        !addresses.is_empty(),
        "the service of the job's first host advertises only {:?}, which this node has too; set \
         its `interfaces` or `advertise_addresses`",
        root.peer_addresses
    );
    let deadline = Instant::now() + RETRY_DURATION;
    let mut result = probe_addresses(socket, &addresses).await;
    while result.is_err() {
        tokio::time::sleep(ATTEMPT_DELAY).await;
        result = probe_addresses(socket, &addresses).await;
        if Instant::now() >= deadline {
            break;
        }
    }
    result.map_err(|errors| {
        anyhow!("its service cannot reach that of the job's first host: {errors}")
    })
}

async fn probe_addresses(socket: &Path, addresses: &[SocketAddr]) -> Result<SocketAddr, String> {
    let mut attempts = JoinSet::new();
    for (index, &address) in (0..).zip(addresses) {
        let socket = socket.to_owned();
        attempts.spawn(async move {
            tokio::time::sleep(ATTEMPT_DELAY * index).await;
            let request = ResolveRequest { node: address.to_string(), name: PROBE_NAME.into() };
            match service_client::connect_client(&socket).await?.resolve(request).await {
                Err(status) if status.code() != tonic::Code::NotFound => {
                    Err(service_client::convert_rpc_error(status))
                }
                _ => Ok(address),
            }
        });
    }
    let mut errors = Vec::new();
    while let Some(result) = attempts.join_next().await {
        match result.expect("a probe does not panic") {
            Ok(address) => return Ok(address),
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    Err(errors.join("; "))
}
