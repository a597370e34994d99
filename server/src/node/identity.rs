//! The identity of this service, as other nodes and its endpoints' addresses carry it.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ring::digest;
use trunkline_proto::address::{Address, Contact};
use trunkline_proto::features::Features;
use trunkline_proto::ids::{EndpointId, EndpointNumber, JobInstance, NodeId};
use trunkline_proto::{FORMAT_VERSION, grpc};
use zerocopy::{FromBytes, IntoBytes};

/// Immutable once the service has started.
pub(crate) struct NodeIdentity {
    pub id: NodeId,
    pub host: String,
    pub incarnation: u64,
    /// Where the peer port is bound, if it is open.
    pub peer_address: Option<SocketAddr>,
    pub contact: Contact,
    /// The unit of its bulk writes.
    pub chunk_bytes: u64,
}

pub(crate) fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The same for each service on `socket` until the node reboots, and different for any other.
///
/// Containers on one machine share its boot id, and may have equal host names and socket paths.
/// Their sockets' directories are still different files.
pub(crate) fn compute_node_id(socket: &Path) -> NodeId {
    let boot_id = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let directory = socket.parent().and_then(|directory| directory.metadata().ok());
    let directory_id = directory.map_or([0; 2], |directory| [directory.dev(), directory.ino()]);
    let (host, path) = (get_host_name(), socket.as_os_str().as_bytes());
    let input = [host.as_bytes(), &boot_id, path, directory_id.as_bytes()].join(&0);
    let hash = digest::digest(&digest::SHA256, &input);
    NodeId::read_from_prefix(hash.as_ref()).expect("a digest is longer than an id").0
}

impl NodeIdentity {
    pub(crate) fn build_address(&self, job: JobInstance, number: EndpointNumber) -> Address {
        Address::new(EndpointId { node: self.id, job, number }, self.contact)
    }

    pub(crate) fn to_message(&self) -> grpc::Identity {
        grpc::Identity {
            format_version: FORMAT_VERSION.into(),
            node: self.id.0,
            incarnation: self.incarnation,
            host: self.host.clone(),
            contact: self.contact.as_bytes().into(),
            chunk_bytes: self.chunk_bytes,
            features: Features::SUPPORTED.0,
        }
    }
}
