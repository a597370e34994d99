//! Loads the cluster key and binds the peer port, at start-up.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;
use trunkline_proto::address::Contact;
use trunkline_proto::grpc::journal_entry::Record;
use trunkline_proto::ids::NodeId;

use super::error::StartError;
use crate::config::Config;
use crate::connection::{KeyStore, bind_listener, choose_contact};
use crate::journal::Key;

pub(super) struct PeerListener {
    pub keys: Arc<KeyStore>,
    pub listener: TcpListener,
    pub address: SocketAddr,
    pub contact: Contact,
}

/// Returns `None` without a cluster key. If `peer_listen` has port 0, it prefers the port of the
/// previous service in `records`, which the addresses of resuming endpoints contain.
pub(super) fn open_peer_listener(
    config: &Config,
    node: NodeId,
    records: &[(Key, Record)],
) -> Result<Option<PeerListener>, StartError> {
    let keys = match KeyStore::open(&config.key_file, node).map(Arc::new) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        result => {
            result.map_err(|error| StartError::Key { path: config.key_file.clone(), error })?
        }
    };
    let requested_address = config.peer_listen;
    let previous_port = find_previous_port(records).filter(|_| requested_address.port() == 0);
    let rebound_listener =
        previous_port.and_then(|port| bind_listener((requested_address.ip(), port).into()).ok());
    let bind_peer_listener = || {
        let listener = rebound_listener.map_or_else(|| bind_listener(requested_address), Ok)?;
        let address = listener.local_addr()?;
        Ok(Some(PeerListener {
            keys,
            listener,
            address,
            contact: choose_contact(config, address)?,
        }))
    };
    bind_peer_listener()
        .map_err(StartError::from_listen_error(format!("{requested_address} (peer_listen)")))
}

fn find_previous_port(records: &[(Key, Record)]) -> Option<u16> {
    records.iter().find_map(|(_, record)| match record {
        Record::Job(job) => job.peer_port.try_into().ok(),
        _ => None,
    })
}
