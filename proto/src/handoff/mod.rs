//! The hand-off socket, which passes the descriptors that gRPC cannot.
//!
//! It is a Unix stream socket. The client sends one [`Request`]. The service replies with an empty
//! text and descriptors, or with the text of a refusal.
//!
//! The reply to [`Request::Attach`] has the segment and one doorbell (an eventfd) for each engine.
//! One more descriptor may follow: a locked file that the client keeps open until its endpoint
//! ends, also while no service runs. A resuming client then confirms with an empty text. Until it
//! has, no engine accesses its ports, and it may close the socket and start again. The socket then
//! stays open as the session socket, and each side detects the other's exit when it closes.
//!
//! On the session socket the client requests direct connections, and the service passes them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use zerocopy::{FromBytes, IntoBytes};

use crate::address::{ADDRESS_BYTES, Address};
pub use crate::grpc::handoff_request::Request;
use crate::grpc::{HandoffRequest, MemoryKind};
use crate::limits::{MAX_ENGINES, MAX_MEMORIES};
use crate::shm::{MemoryFile, Segment};

/// The length of a token.
pub const TOKEN_BYTES: usize = 16;
/// The refusal of a request for a memory whose owner has yet to resume after a restart.
pub const OWNER_NOT_RESUMED: &str = "the memory's owner has not resumed yet";
const MAX_DESCRIPTORS: usize = 1 + MAX_MEMORIES;
const _: () = assert!(2 + MAX_ENGINES <= MAX_DESCRIPTORS);
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// A request with its descriptors, all validated.
pub struct ReceivedRequest {
    /// What the client asks for.
    pub request: Request,
    /// The client's memories, in the order of their ids. There is at least one.
    pub memories: Vec<MemoryFile>,
    /// The segment of its job, if it has been given that before.
    pub segment: Option<MemoryFile>,
}

/// Sends `request` with all of the endpoint's `memories`, and with its job's `segment` if it has one.
pub fn send_request(
    socket: impl AsFd,
    request: Request,
    memories: &[Arc<MemoryFile>],
    segment: Option<&Segment>,
) -> io::Result<()> {
    let memory_kinds = vec![MemoryKind::Memfd.into(); memories.len()];
    let descriptors = memories.iter().map(|memory| memory.as_fd()).chain(segment.map(AsFd::as_fd));
    let bytes = HandoffRequest { request: Some(request), memory_kinds }.encode_to_vec();
    send(socket, &bytes, &descriptors.collect::<Vec<_>>())
}

/// Receives what [`send_request`] sent.
pub fn receive_request(socket: impl AsFd) -> io::Result<ReceivedRequest> {
    let (bytes, descriptors) = receive(socket)?;
    let HandoffRequest { request, memory_kinds } = HandoffRequest::decode(&bytes[..])?;
    let (memory_count, descriptor_count) = (memory_kinds.len(), descriptors.len());
    let is_count_valid = (1..=MAX_MEMORIES).contains(&memory_count)
        && (memory_count..=memory_count + 1).contains(&descriptor_count);
    let Some(request) = request.filter(|_| is_count_valid) else {
        return Err(io::Error::other(format!(
            "malformed hand-off request: {memory_count} memories, {descriptor_count} descriptors"
        )));
    };
    if let Some(kind) = memory_kinds.iter().find(|&&kind| kind != MemoryKind::Memfd.into()) {
        return Err(io::Error::other(format!("memory kind {kind} is not supported")));
    }
    let mut memories: Vec<_> =
        descriptors.into_iter().map(MemoryFile::from_descriptor).collect::<io::Result<_>>()?;
    let segment = memories.split_off(memory_count).pop();
    Ok(ReceivedRequest { request, memories, segment })
}

/// Sends one message: a length byte, up to 255 of `bytes`, and `descriptors`.
pub fn send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let len = u8::try_from(bytes.len()).unwrap_or(u8::MAX);
    let mut buffer = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = SendAncillaryBuffer::new(&mut buffer);
    assert!(ancillary.push(SendAncillaryMessage::ScmRights(descriptors)));
    let prefix = [len];
    let slices = [IoSlice::new(&prefix), IoSlice::new(&bytes[..len.into()])];
    rustix::io::retry_on_intr(|| sendmsg(&socket, &slices, &mut ancillary, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Receives what one call of [`send`] sent, which the kernel delivers whole.
pub fn receive(socket: impl AsFd) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut bytes = [0; 256];
    let mut buffer = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = RecvAncillaryBuffer::new(&mut buffer);
    let received = rustix::io::retry_on_intr(|| {
        recvmsg(
            &socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let mut descriptors = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(io::Error::other("no room for the descriptors of a hand-off; see ulimit -n"));
    }
    if received.bytes != 1 + usize::from(bytes[0]) {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((bytes[1..received.bytes].to_vec(), descriptors))
}

/// A direct connection that the service passes to an endpoint.
pub struct DirectOffer<S> {
    /// The endpoint at its other end. Only the id in the address is set.
    pub peer: Address,
    /// Identifies it at both ends.
    pub id: u64,
    /// As measured while it was being established.
    pub round_trip_time: Duration,
    /// Its TCP socket.
    pub socket: S,
}

impl<S> DirectOffer<S> {
    /// The same offer, with its socket converted by `convert`.
    pub fn map_socket<T>(self, convert: impl FnOnce(S) -> T) -> DirectOffer<T> {
        let Self { peer, id, round_trip_time, socket } = self;
        DirectOffer { peer, id, round_trip_time, socket: convert(socket) }
    }
}

/// Asks on a session socket for a direct connection to `peer`. It never blocks.
pub fn send_direct_request(socket: impl AsFd, peer: &Address) -> io::Result<()> {
    rustix::net::send(socket, &peer.to_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives what [`send_direct_request`] sent, which the kernel delivers whole.
pub fn receive_direct_request(socket: impl AsFd) -> io::Result<Address> {
    let mut bytes = [0; ADDRESS_BYTES];
    let len = rustix::io::retry_on_intr(|| rustix::io::read(&socket, &mut bytes))?;
    Address::from_bytes(&bytes[..len]).map_err(io::Error::other)
}

/// Sends `offer` on a session socket.
pub fn send_direct_offer(socket: impl AsFd, offer: DirectOffer<BorrowedFd<'_>>) -> io::Result<()> {
    let words = [offer.id, offer.round_trip_time.as_micros() as u64];
    send(socket, &[&offer.peer.to_bytes()[..], words.as_bytes()].concat(), &[offer.socket])
}

/// Receives what [`send_direct_offer`] sent.
pub fn receive_direct_offer(socket: impl AsFd) -> io::Result<DirectOffer<OwnedFd>> {
    let (bytes, mut descriptors) = receive(socket)?;
    let (Ok((peer, [id, microseconds])), Some(socket)) =
        (<[u64; 2]>::read_from_suffix(&bytes), descriptors.pop())
    else {
        return Err(io::Error::other(format!("malformed direct offer of {} bytes", bytes.len())));
    };
    let peer = Address::from_bytes(peer).map_err(io::Error::other)?;
    Ok(DirectOffer { peer, id, round_trip_time: Duration::from_micros(microseconds), socket })
}
