//! Exchanges memfds with the service: registers this endpoint's, and obtains those of local peers.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use trunkline_proto::grpc::{MemoryExchange, MemoryRef};
use trunkline_proto::handoff::{self, OWNER_NOT_RESUMED, Request};
use trunkline_proto::ids::{AreaId, EndpointId, MemoryId};
use trunkline_proto::limits::MAX_MEMORIES;
use trunkline_proto::shm::{MemoryFile, Segment};
use trunkline_proto::socket::get_handoff_socket;

use super::attachment::convert_handoff_error;
use super::rpc::{REPLY_TIMEOUT, connect_without_blocking, retry_during_restart};
use crate::{Error, Result};

/// How long a request for a peer's memory waits for the service. It can be made in a poll.
const RESOLVE_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(super) struct MemoryExchanger {
    socket: PathBuf,
    /// Weak, because the segment's resolver holds this.
    segment: Weak<Segment>,
    endpoint: EndpointId,
    area: AreaId,
}

impl MemoryExchanger {
    pub(super) fn new(
        socket: &Path,
        segment: &Arc<Segment>,
        endpoint: EndpointId,
        area: AreaId,
    ) -> Self {
        Self { socket: socket.into(), segment: Arc::downgrade(segment), endpoint, area }
    }

    /// Opens a memory of a local peer. Fails with `WouldBlock` while that peer has yet to resume
    /// after a restart, and with `NotConnected` while the service does not reply.
    pub(super) fn open_peer_memory(&self, area: AreaId, id: MemoryId) -> io::Result<MemoryFile> {
        let segment = self.segment.upgrade().ok_or(ErrorKind::NotFound)?;
        if let Some(file) = segment.open_peer_memory(area, id) {
            return Ok(file);
        }
        let (memories, requested_memory) =
            (segment.areas().list_files(self.area), MemoryRef { area: area.0, id: id.0 });
        let reply = self.send_request(&segment, &memories, Some(requested_memory), RESOLVE_TIMEOUT);
        match reply.map_err(|error| io::Error::new(ErrorKind::NotConnected, error))? {
            (_, Some(descriptor)) => MemoryFile::from_descriptor(descriptor),
            (refusal, None) if refusal == OWNER_NOT_RESUMED => {
                Err(io::Error::new(ErrorKind::WouldBlock, refusal))
            }
            (refusal, None) => Err(io::Error::other(refusal)),
        }
    }

    /// Makes `file` the next memory of this endpoint's area.
    pub(super) fn register_memory(
        &self,
        segment: &Segment,
        file: &Arc<MemoryFile>,
    ) -> Result<MemoryId> {
        let mut memories = segment.areas().list_files(self.area);
        if memories.len() == MAX_MEMORIES {
            let limit = MAX_MEMORIES - 1;
            return Err(Error::Invalid(format!(
                "an endpoint can register {limit} shared memories"
            )));
        }
        memories.push(file.clone());
        let (refusal, _) = retry_during_restart(&self.socket, |_| {
            self.send_request(segment, &memories, None, REPLY_TIMEOUT)
        })?;
        if !refusal.is_empty() {
            return Err(Error::Refused(refusal));
        }
        segment.areas().add_file(self.area, file.clone()).map_err(Error::system("register memory"))
    }

    /// Returns the text of a refusal, and the requested descriptor.
    fn send_request(
        &self,
        segment: &Segment,
        memories: &[Arc<MemoryFile>],
        requested_memory: Option<MemoryRef>,
        timeout: Duration,
    ) -> Result<(String, Option<OwnedFd>)> {
        let exchange = MemoryExchange {
            job: self.endpoint.job.0,
            endpoint: self.endpoint.number.0,
            requested: requested_memory,
        };
        let stream = connect_without_blocking(&get_handoff_socket(&self.socket))?;
        let (refusal, mut descriptors) = stream
            .set_nonblocking(false)
            .and_then(|()| stream.set_read_timeout(Some(timeout)))
            .and_then(|()| {
                handoff::send_request(&stream, Request::Exchange(exchange), memories, Some(segment))
            })
            .and_then(|()| handoff::receive(&stream))
            .map_err(convert_handoff_error)?;
        Ok((String::from_utf8_lossy(&refusal).into(), descriptors.pop()))
    }
}
