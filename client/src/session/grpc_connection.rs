//! The connection to a real service, by gRPC and the hand-off socket, across its restarts.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, futimens};
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::address::Address;
use trunkline_proto::features::Features;
use trunkline_proto::grpc::{AttachReply, AttachRequest, Ranked, Resume};
use trunkline_proto::handoff::DirectOffer;
use trunkline_proto::ids::AreaId;
use trunkline_proto::shm::{AreaTable, Ending, JobKind, MemoryFile, Segment};

use super::attachment::{Attachment, Handoff, ResumeRequest};
use super::connection::{ServiceConnection, ServiceEvent};
use super::outage::{Outage, OutageEvent, report_end_later};
use super::rpc::retry_before;
use crate::launcher::describe_launch;
use crate::{Error, Result};

enum ConnectionState {
    Attached(Attachment),
    Outage(Outage),
    /// The endpoint has ended.
    Detached,
}

pub(super) struct GrpcConnection {
    state: ConnectionState,
    /// Also holds the socket, the segment and the published names.
    resume_request: ResumeRequest,
    restart_timeout: Duration,
    /// Shows a later service that the endpoint is alive, or by its timestamps that it has closed.
    liveness_lock: Option<OwnedFd>,
}

impl GrpcConnection {
    pub(super) fn attach(
        socket: PathBuf,
        job: String,
        ranked: Option<Ranked>,
        deadline: Option<Instant>,
    ) -> Result<(Self, AttachReply)> {
        let job_kind = ranked.as_ref().map_or(JobKind::Open, |ranked| JobKind::Ranked(ranked.size));
        let request = AttachRequest {
            format_version: FORMAT_VERSION.into(),
            launch: Some(describe_launch(&job, ranked.is_some())),
            job,
            ranked,
            resume: None,
            features: Features::SUPPORTED.0,
        };
        let memory = Arc::new(
            AreaTable::create_file(0).map_err(Error::system("create the endpoint's memory"))?,
        );
        let (attachment, Handoff { reply, segment_file, liveness_lock }) =
            retry_before(&socket, deadline, |stream| {
                Attachment::open(
                    stream,
                    &socket,
                    request.clone(),
                    std::slice::from_ref(&memory),
                    None,
                    deadline,
                )
            })?;
        let area = AreaId(reply.area);
        let segment = MemoryFile::from_descriptor(segment_file)
            .and_then(|file| Segment::open(file, job_kind))
            .and_then(|segment| segment.areas().add_file(area, memory).map(|_| segment))
            .map_err(Error::system("map the job's memory"))?;
        let resume = Resume {
            address: reply.address.clone(),
            slot: reply.slot,
            area: reply.area,
            lost_peers: 0,
        };
        let connection = Self {
            state: ConnectionState::Attached(attachment),
            resume_request: ResumeRequest {
                socket,
                attach_request: AttachRequest { resume: Some(resume), ..request },
                segment: Arc::new(segment),
                area,
                names: Vec::new(),
            },
            restart_timeout: Duration::from_millis(
                reply.settings.unwrap_or_default().restart_timeout_ms,
            ),
            liveness_lock,
        };
        Ok((connection, reply))
    }

    pub(super) fn segment(&self) -> &Arc<Segment> {
        &self.resume_request.segment
    }
}

impl ServiceConnection for GrpcConnection {
    fn socket(&self) -> &Path {
        &self.resume_request.socket
    }

    fn get_doorbells(&self) -> Arc<[OwnedFd]> {
        match &self.state {
            ConnectionState::Attached(attachment) => attachment.doorbells().clone(),
            _ => Arc::default(),
        }
    }

    fn is_connected(&self) -> bool {
        matches!(&self.state, ConnectionState::Attached(attachment) if !attachment.is_closed())
    }

    fn get_next_attempt(&self) -> Option<Instant> {
        match &self.state {
            ConnectionState::Outage(outage) => Some(outage.get_next_attempt()),
            _ => None,
        }
    }

    fn poll_service(&mut self) -> Result<Option<ServiceEvent>> {
        if matches!(&self.state, ConnectionState::Attached(attachment) if attachment.is_closed()) {
            self.state = ConnectionState::Outage(Outage::new(self.restart_timeout));
        }
        let ConnectionState::Outage(outage) = &mut self.state else { return Ok(None) };
        Ok(outage.poll(&self.resume_request.socket)?.map(|event| match event {
            OutageEvent::Connected => ServiceEvent::Connected,
            OutageEvent::Resumed(attachment) => {
                self.state = ConnectionState::Attached(attachment);
                ServiceEvent::Resumed
            }
        }))
    }

    fn start_resume(&mut self, lost_peer_count: u32) {
        if let ConnectionState::Outage(outage) = &mut self.state {
            let mut request = self.resume_request.clone();
            request.attach_request.resume.get_or_insert_default().lost_peers = lost_peer_count;
            outage.start_resume(request);
        }
    }

    fn request_direct(&mut self, peer: &Address) {
        if let ConnectionState::Attached(attachment) = &self.state {
            attachment.request_direct(peer);
        }
    }

    fn take_direct_offer(&mut self) -> Option<DirectOffer<OwnedFd>> {
        let ConnectionState::Attached(attachment) = &self.state else { return None };
        attachment.take_direct_offer()
    }

    fn publish_name(&mut self, name: &str) -> Result<()> {
        let ConnectionState::Attached(attachment) = &self.state else {
            return Err(Error::NotRunning(self.socket().into()));
        };
        attachment.publish_name(self.socket(), name)?;
        self.resume_request.names.push(name.into());
        Ok(())
    }

    fn disconnect(&mut self, ending: Ending, has_remote_peers: bool) {
        if let Some(liveness_lock) = self.liveness_lock.take()
            && ending == Ending::Left
        {
            // Another user than the file's owner may set only the current time.
            let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
            let _ =
                futimens(liveness_lock, &Timestamps { last_access: now, last_modification: now });
        }
        self.resume_request.names.clear();
        match std::mem::replace(&mut self.state, ConnectionState::Detached) {
            ConnectionState::Attached(attachment) if !attachment.is_closed() => attachment.close(),
            ConnectionState::Attached(_) | ConnectionState::Outage(_) if has_remote_peers => {
                report_end_later(self.resume_request.clone());
            }
            _ => {}
        }
    }
}
