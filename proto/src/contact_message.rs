//! Conversions between a node's [`Contact`] and its text form in gRPC messages.

use std::net::SocketAddr;

use crate::address::Contact;
use crate::grpc::PeerContact;
use crate::ids::NodeId;

impl PeerContact {
    /// Describes the service of `node`, which listens at `contact`.
    pub fn new(node: NodeId, contact: Contact) -> Self {
        let addresses = contact.sockets().map(|address| address.to_string()).collect();
        Self { node: node.to_string(), addresses }
    }

    /// Returns `None` if the node or an address is malformed, or if there is no address.
    pub fn parse(&self) -> Option<(NodeId, Contact)> {
        let node = NodeId(u64::from_str_radix(&self.node, 16).ok()?);
        let addresses = self.addresses.iter().map(|address| address.parse().ok());
        let addresses: Vec<SocketAddr> = addresses.collect::<Option<_>>()?;
        Some((node, Contact::new(addresses.first()?.port(), addresses.iter().map(SocketAddr::ip))))
    }
}
