//! Mutual TLS from the cluster key alone.
//!
//! Each service signs a certificate for itself with the key, and trusts whatever the key has
//! signed. Its certificate names its node, so dialling an address that leads to another node, or
//! back to oneself, fails in the handshake.

use std::error::Error;
use std::sync::Arc;

use rcgen::{CertificateParams, KeyPair};
use rustls::client::Resumption;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, NamedGroup, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use trunkline_proto::ids::NodeId;

use crate::key::{ClusterKey, Secret};

/// What precedes an Ed25519 seed in PKCS #8.
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// The end of an error that says that another node's cluster key differs.
pub const KEY_MISMATCH_REASON: &str = "it has another cluster key";

pub(super) struct TlsConfig {
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
}

/// The TLS server name of `node`, or the one that every node accepts.
pub(super) fn build_server_name(node: Option<NodeId>) -> ServerName<'static> {
    let name = node.map_or("any.trunkline".into(), |node| format!("n{node}.trunkline"));
    name.try_into().expect("it is a valid DNS name")
}

fn create_certificate(
    secret: &Secret,
    node: NodeId,
) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), rcgen::Error> {
    let key = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, secret].concat());
    let names = [None, Some(node)].map(|node| build_server_name(node).to_str().into_owned());
    let certificate = CertificateParams::new(names)?.self_signed(&KeyPair::try_from(&key)?)?;
    Ok((certificate.into(), key.into()))
}

impl TlsConfig {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum exchange, which short-lived tokens do not need"
    )]
    pub(super) fn new(
        key: &ClusterKey,
        node: NodeId,
    ) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let mut roots = RootCertStore::empty();
        for secret in key.secrets() {
            roots.add(create_certificate(secret, node)?.0)?;
        }
        let mut provider = rustls::crypto::ring::default_provider();
        // The default, P-384, takes ten times as long, and is no stronger than the Ed25519 keys.
        provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
        let (roots, provider) = (Arc::new(roots), Arc::new(provider));
        let (certificate, key) = create_certificate(&key.secrets()[0], node)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(vec![certificate.clone()], key.clone_key())?;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key)?;
        // Sessions would cost memory for each peer.
        (server.send_tls13_tickets, client.resumption) = (0, Resumption::disabled());
        (server.alpn_protocols, client.alpn_protocols) = (vec![b"h2".into()], vec![b"h2".into()]);
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }
}

/// Translates a TLS error into its likely cause for an administrator.
pub(super) fn describe_handshake_error(error: &std::io::Error) -> String {
    use rustls::CertificateError::NotValidForNameContext;
    match error.get_ref().and_then(|error| error.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(NotValidForNameContext { .. })) => {
            "another service answers there".into()
        }
        Some(rustls::Error::InvalidCertificate(_)) => KEY_MISMATCH_REASON.into(),
        _ => error.to_string(),
    }
}
