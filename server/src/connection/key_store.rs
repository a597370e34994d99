//! [`KeyStore`] owns the cluster key and the TLS settings made from it, which a reload replaces.

use std::io;
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, RwLock};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use trunkline_proto::ids::NodeId;

use super::tls::TlsConfig;
use crate::key::ClusterKey;

pub(crate) struct KeyStore {
    path: PathBuf,
    node: NodeId,
    current: RwLock<(ClusterKey, TlsConfig)>,
    /// Held during a reload, so that the file's latest contents are stored last.
    reload_lock: Mutex<()>,
}

fn load_key(path: &Path, node: NodeId) -> io::Result<(ClusterKey, TlsConfig)> {
    let key = ClusterKey::read(path)?;
    let tls = TlsConfig::new(&key, node).map_err(io::Error::other)?;
    Ok((key, tls))
}

impl KeyStore {
    pub(crate) fn open(path: &Path, node: NodeId) -> io::Result<Self> {
        let current = load_key(path, node)?.into();
        Ok(Self { current, path: path.into(), node, reload_lock: Mutex::new(()) })
    }

    /// Reads the file again. Established connections are unaffected, and an error changes nothing.
    pub(crate) fn reload(&self) -> Result<(), String> {
        let _guard = self.reload_lock.lock();
        let (key, tls) = load_key(&self.path, self.node).map_err(|error| {
            format!("cannot use the cluster key {}: {error}", self.path.display())
        })?;
        let fingerprints = key.list_fingerprints();
        if fingerprints != self.list_fingerprints() {
            tracing::info!(keys = fingerprints.join(", "), "the cluster key has changed");
        }
        *self.current.write() = (key, tls);
        Ok(())
    }

    pub(crate) fn list_fingerprints(&self) -> Vec<String> {
        self.current.read().0.list_fingerprints()
    }

    pub(crate) fn accepts_metrics_token(&self, token: &str) -> bool {
        self.current.read().0.accepts_metrics_token(token)
    }

    pub(super) fn get_acceptor(&self) -> TlsAcceptor {
        self.current.read().1.acceptor.clone()
    }

    pub(super) fn get_connector(&self) -> TlsConnector {
        self.current.read().1.connector.clone()
    }
}
