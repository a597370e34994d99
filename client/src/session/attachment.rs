//! What one service process gives an endpoint, and the exchange that obtains it.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use trunkline_proto::address::Address;
use trunkline_proto::grpc::{AttachReply, AttachRequest, PublishRequest};
use trunkline_proto::handoff::{self, DirectOffer, Request};
use trunkline_proto::ids::AreaId;
use trunkline_proto::shm::{MemoryFile, Segment};
use trunkline_proto::socket::get_handoff_socket;

use super::rpc::{call_service, call_with_timeout, compute_reply_timeout, connect, connect_before};
use crate::{Error, Result};

pub(super) struct Attachment {
    token: Vec<u8>,
    /// Each side learns of the other's end when this closes.
    session_socket: UnixStream,
    doorbells: Arc<[OwnedFd]>,
}

/// What only the first attach of an endpoint returns.
pub(super) struct Handoff {
    pub(super) reply: AttachReply,
    pub(super) segment_file: OwnedFd,
    pub(super) liveness_lock: Option<OwnedFd>,
}

/// All that a thread needs to resume an endpoint with a new service.
#[derive(Clone)]
pub(super) struct ResumeRequest {
    pub(super) socket: PathBuf,
    pub(super) attach_request: AttachRequest,
    pub(super) segment: Arc<Segment>,
    pub(super) area: AreaId,
    pub(super) names: Vec<String>,
}

impl Attachment {
    /// Attaches over `stream`, a connection to `socket`. It passes the endpoint's `memories`, and for
    /// a resume also the job's `segment`. No wait lasts beyond `deadline`.
    pub(super) fn open(
        stream: UnixStream,
        socket: &Path,
        request: AttachRequest,
        memories: &[Arc<MemoryFile>],
        segment: Option<&Segment>,
        deadline: Option<Instant>,
    ) -> Result<(Self, Handoff)> {
        let timeout = compute_reply_timeout(deadline);
        let reply =
            call_with_timeout(stream, timeout, async |mut node| node.attach(request).await)?;
        let session_socket = connect_before(&get_handoff_socket(socket), deadline)?;
        let (refusal, descriptors) = session_socket
            .set_read_timeout(Some(compute_reply_timeout(deadline)))
            .and_then(|()| {
                handoff::send_request(
                    &session_socket,
                    Request::Attach(reply.token.clone()),
                    memories,
                    segment,
                )
            })
            .and_then(|()| handoff::receive(&session_socket))
            .map_err(convert_handoff_error)?;
        let mut descriptors = descriptors.into_iter();
        let segment_file = descriptors
            .next()
            .ok_or_else(|| Error::Refused(String::from_utf8_lossy(&refusal).into()))?;
        if segment.is_some() {
            handoff::send(&session_socket, &[], &[]).map_err(convert_handoff_error)?;
        }
        let doorbells = descriptors.by_ref().take(reply.engines as usize).collect();
        let attachment = Self { token: reply.token.clone(), session_socket, doorbells };
        Ok((attachment, Handoff { reply, segment_file, liveness_lock: descriptors.next() }))
    }

    /// One for each engine.
    pub(super) fn doorbells(&self) -> &Arc<[OwnedFd]> {
        &self.doorbells
    }

    pub(super) fn publish_name(&self, socket: &Path, name: &str) -> Result<()> {
        let request = PublishRequest { token: self.token.clone(), name: name.into() };
        call_service(connect(socket)?, async |mut node| node.publish(request).await).map(drop)
    }

    /// Whether the service has closed its side.
    pub(super) fn is_closed(&self) -> bool {
        self.has_event(PollFlags::RDHUP)
    }

    fn has_event(&self, event: PollFlags) -> bool {
        poll(&mut [PollFd::new(&self.session_socket, event)], Some(&Timespec::default())) == Ok(1)
    }

    pub(super) fn request_direct(&self, peer: &Address) {
        // A request that finds the socket full or closed is one more refusal.
        let _ = handoff::send_direct_request(&self.session_socket, peer);
    }

    /// Skips an offer for whose socket the process has no free descriptor.
    pub(super) fn take_direct_offer(&self) -> Option<DirectOffer<OwnedFd>> {
        while self.has_event(PollFlags::IN) && !self.is_closed() {
            if let Ok(offer) = handoff::receive_direct_offer(&self.session_socket) {
                return Some(offer);
            }
        }
        None
    }

    /// Tells the service that the endpoint has ended, even if a forked child holds the socket.
    pub(super) fn close(&self) {
        let _ = self.session_socket.shutdown(std::net::Shutdown::Both);
    }
}

impl ResumeRequest {
    pub(super) fn send(&self, stream: UnixStream) -> Result<Attachment> {
        let (request, memories) =
            (self.attach_request.clone(), self.segment.areas().list_files(self.area));
        let (attachment, _) =
            Attachment::open(stream, &self.socket, request, &memories, Some(&self.segment), None)?;
        for name in &self.names {
            // If another endpoint took the name meanwhile it keeps it; if the service is gone
            // again, the next one is asked.
            let _ = attachment.publish_name(&self.socket, name);
        }
        Ok(attachment)
    }
}

pub(super) fn convert_handoff_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            Error::ServiceLost(format!("it disconnected during the hand-off: {error}"))
        }
        _ => Error::system("get the job's memory from the Trunkline service")(error),
    }
}
