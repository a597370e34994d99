//! An endpoint's session with its node's service: its identity, its job's shared memory, and the
//! connection through which it resumes after a restart.

mod attachment;
mod connection;
mod exchange;
mod grpc_connection;
mod join_progress;
mod outage;
mod quota;
mod rpc;
mod stream;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use trunkline_proto::address::Address;
use trunkline_proto::features::Features;
use trunkline_proto::grpc::{AttachReply, ClientSettings, Ranked, ResolveRequest};
use trunkline_proto::handoff::DirectOffer;
use trunkline_proto::ids::{AreaId, MemoryId, Slot};
use trunkline_proto::shm::{Ending, JobHeader, JobKind, Member, MemoryFile, Segment, Shared};

pub use self::connection::{ServiceConnection, ServiceEvent};
use self::exchange::MemoryExchanger;
use self::grpc_connection::GrpcConnection;
pub(crate) use self::join_progress::{JOIN_WARNING_DELAY, print_join_warning};
pub(crate) use self::quota::{PendingRelease, RegionQuota};
use self::rpc::call_service;
pub(crate) use self::rpc::retry_during_restart;
use crate::{Error, Result};

pub(crate) struct Session {
    job_name: String,
    job_hash: u64,
    segment: Arc<Segment>,
    member: Shared<Member>,
    address: Address,
    slot: Slot,
    area: AreaId,
    settings: ClientSettings,
    features: Features,
    memory_exchanger: MemoryExchanger,
    connection: Box<dyn ServiceConnection>,
    /// The member's `direct_offer_count` when offers were last taken.
    taken_offer_count: u32,
}

impl Session {
    /// Attaches to the job `job_name` through the service at `socket`, or fails at `deadline`.
    pub(crate) fn attach(
        socket: &Path,
        job_name: &str,
        ranked: Option<Ranked>,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let (connection, reply) =
            GrpcConnection::attach(socket.into(), job_name.into(), ranked, deadline)?;
        Self::new(job_name, connection.segment().clone(), &reply, Box::new(connection))
    }

    pub(crate) fn new(
        job_name: &str,
        segment: Arc<Segment>,
        reply: &AttachReply,
        connection: Box<dyn ServiceConnection>,
    ) -> Result<Self> {
        let member = segment.members().project(|members| &members[reply.slot as usize]);
        let (address, area) = (parse_address(&reply.address)?, AreaId(reply.area));
        let features = Features::negotiate(reply.features);
        member.features.store(features.0, Relaxed);
        member.process.record_self();
        for (id, file) in (0..).zip(segment.areas().list_files(area)) {
            member.process.record_memory(MemoryId(id), &file);
        }
        let memory_exchanger =
            MemoryExchanger::new(connection.socket(), &segment, address.id(), area);
        let resolver = memory_exchanger.clone();
        segment.areas().set_resolver(move |area, id| resolver.open_peer_memory(area, id));
        // FNV-1a, which is the same in every process and release.
        let add_byte = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Ok(Self {
            job_name: job_name.into(),
            job_hash: job_name.bytes().fold(0xcbf2_9ce4_8422_2325, add_byte),
            segment,
            member,
            address,
            slot: Slot(reply.slot),
            area,
            features,
            memory_exchanger,
            settings: reply.settings.unwrap_or_default(),
            connection,
            taken_offer_count: 0,
        })
    }

    pub(crate) fn job_name(&self) -> &str {
        &self.job_name
    }

    pub(crate) fn job_hash(&self) -> u64 {
        self.job_hash
    }

    pub(crate) fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    pub(crate) fn job_header(&self) -> &Shared<JobHeader> {
        self.segment.header()
    }

    pub(crate) fn member(&self) -> &Shared<Member> {
        &self.member
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    pub(crate) fn slot(&self) -> Slot {
        self.slot
    }

    pub(crate) fn area(&self) -> AreaId {
        self.area
    }

    pub(crate) fn settings(&self) -> ClientSettings {
        self.settings
    }

    pub(crate) fn connection(&self) -> &dyn ServiceConnection {
        &*self.connection
    }

    pub(crate) fn connection_mut(&mut self) -> &mut dyn ServiceConnection {
        &mut *self.connection
    }

    #[inline(always)]
    pub(crate) fn has_direct_offers(&self) -> bool {
        self.member.direct_offer_count.load(Relaxed) != self.taken_offer_count
    }

    /// The direct connections that the service has passed since the last call.
    pub(crate) fn take_direct_offers(&mut self) -> impl Iterator<Item = DirectOffer<OwnedFd>> {
        self.taken_offer_count = self.member.direct_offer_count.load(Acquire);
        std::iter::from_fn(|| self.connection.take_direct_offer())
    }

    /// Whether the service has been found gone, and no other has taken the endpoint back yet.
    pub(crate) fn is_in_outage(&self) -> bool {
        self.connection.get_next_attempt().is_some()
    }

    /// Whether the job is known to need no engine.
    pub(crate) fn is_job_on_one_node(&self) -> bool {
        self.segment.job_kind() != JobKind::Open && self.job_header().node_count() == 1
    }

    pub(crate) fn create_region_quota(&self) -> RegionQuota {
        let socket = self.settings.has_region_quota.then(|| self.connection.socket().into());
        RegionQuota::new(self.settings.region_limit, socket, self.address)
    }

    /// Adds `file` to this endpoint's area, for engines and local peers to access.
    pub(crate) fn register_memory(&self, file: &Arc<MemoryFile>) -> Result<MemoryId> {
        if !self.features.contains(Features::REGISTERED_MEMORY) {
            return Err(Error::Incompatible(format!(
                "the service's features, {}, do not include registered memory",
                self.features
            )));
        }
        let id = self.memory_exchanger.register_memory(&self.segment, file)?;
        self.member.process.record_memory(id, file);
        Ok(id)
    }

    /// Records `ending` in the segment, unless that has one already, and tells the service.
    pub(crate) fn disconnect(&mut self, ending: Ending, has_remote_peers: bool) {
        let ending = self.member.record_ending(self.address.id().number, ending);
        if !self.connection.is_connected() {
            self.notify_members();
        }
        self.connection.disconnect(ending, has_remote_peers);
    }

    /// Makes the job's endpoints on this node check for changes, when the service cannot.
    pub(crate) fn notify_members(&self) {
        self.job_header().record_change();
        self.segment.used_members().iter().for_each(|member| member.wake_flag.wake());
    }
}

/// The address of the endpoint that was published as `name` on `node`.
pub fn resolve_name(socket: &Path, node: &str, name: &str) -> Result<Address> {
    let reply = retry_during_restart(socket, |stream| {
        let request = ResolveRequest { node: node.into(), name: name.into() };
        call_service(stream, async |mut node| node.resolve(request).await)
    })?;
    parse_address(&reply.address)
}

fn parse_address(bytes: &[u8]) -> Result<Address> {
    Address::from_bytes(bytes).map_err(|error| Error::Incompatible(error.to_string()))
}
