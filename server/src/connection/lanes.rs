//! The values that a handshake produces: the peer's validated identity, and a connection's lanes.

use std::any::Any;
use std::sync::Arc;

use tonic::Status;
use trunkline_proto::address::Contact;
use trunkline_proto::grpc::Identity;
use trunkline_proto::ids::NodeId;
use zerocopy::FromBytes;

use super::peer_port::ExpectedLane;
use crate::node::check_version;
use crate::transport::{TransportKind, tcp, verbs};

const MIN_CHUNK_BYTES: u64 = 4096;

/// Another node's [`Identity`], validated.
pub(super) struct PeerIdentity {
    pub node: NodeId,
    pub host: String,
    pub contact: Contact,
    pub incarnation: u64,
    pub chunk_bytes: u64,
}

impl PeerIdentity {
    pub(super) fn from_message(identity: Option<Identity>) -> Result<Self, Status> {
        let Identity { format_version, node, incarnation, host, contact, chunk_bytes, .. } =
            identity.unwrap_or_default();
        check_version(&host, format_version)?;
        if !chunk_bytes.is_power_of_two() || chunk_bytes < MIN_CHUNK_BYTES {
            return Err(Status::invalid_argument(format!(
                "the handshake of {host} has chunk_bytes {chunk_bytes}, which is not a power of \
                 two of at least {MIN_CHUNK_BYTES}"
            )));
        }
        let contact = Contact::read_from_bytes(&contact).map_err(|_| {
            let (len, expected_len) = (contact.len(), size_of::<Contact>());
            Status::invalid_argument(format!(
                "the handshake of {host} has a contact of {len} bytes, not {expected_len}"
            ))
        })?;
        Ok(Self { node: NodeId(node), host, contact, incarnation, chunk_bytes })
    }
}

/// The listener's lanes between `Open` and `Finish`.
pub(super) enum PendingLanes {
    Tcp { frames: ExpectedLane, bulk: ExpectedLane, no_rdma_reason: String },
    Rdma(Box<verbs::Handshake>),
}

pub(super) struct ConnectedLanes {
    pub transport: TransportKind,
    pub lanes: Box<dyn Any + Send>,
    /// The frame size of each lane except the bulk lane.
    pub frame_bytes: Vec<usize>,
    /// The RDMA ports, or why the transport is not RDMA.
    pub description: String,
    /// `None` on TCP.
    pub rails: Option<Arc<verbs::RailSet>>,
}

impl ConnectedLanes {
    pub(super) fn from_tcp(lanes: tcp::Lanes, no_rdma_reason: String) -> Self {
        let (lanes, frame_bytes) = (Box::new(lanes), vec![tcp::FRAME_BYTES]);
        Self {
            transport: TransportKind::Tcp,
            lanes,
            frame_bytes,
            description: no_rdma_reason,
            rails: None,
        }
    }

    pub(super) fn from_rdma(lanes: verbs::Lanes) -> Self {
        let (frame_bytes, description) = (lanes.frame_bytes.clone(), lanes.description.clone());
        let rails = Some(lanes.rails.clone());
        Self {
            transport: TransportKind::Rdma,
            lanes: Box::new(lanes),
            frame_bytes,
            description,
            rails,
        }
    }
}

/// The result of a completed handshake.
pub(super) struct EstablishedConnection {
    pub peer: PeerIdentity,
    /// The number of the attempt that made it.
    pub epoch: u64,
    pub lanes: ConnectedLanes,
    /// It is on TCP, and the initiator should retry RDMA later.
    pub may_upgrade: bool,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use trunkline_proto::FORMAT_VERSION;

    use super::*;

    proptest! {
        #[test]
        fn any_identity_is_rejected_or_valid(
            format_version in prop_oneof![4 => Just(FORMAT_VERSION.into()), 1 => any::<u32>()],
            chunk_bytes in prop_oneof![(0..64).prop_map(|bits| 1u64 << bits), any::<u64>()],
            len in prop_oneof![4 => Just(size_of::<Contact>()), 1 => 0..80usize],
            bytes in prop::collection::vec(prop_oneof![0..8u8, any::<u8>()], 80),
        ) {
            let contact = bytes[..len].to_vec();
            let identity = Identity { format_version, chunk_bytes, contact, ..Identity::default() };
            if let Ok(peer) = PeerIdentity::from_message(Some(identity)) {
                prop_assert_eq!(format_version, u32::from(FORMAT_VERSION));
                prop_assert!(peer.chunk_bytes >= 4096 && peer.chunk_bytes.is_power_of_two());
                prop_assert!(peer.contact.sockets().count() <= len / 4);
            }
        }
    }
}
