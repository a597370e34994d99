//! The descriptor hand-off, and the session socket that stays open after it.
//!
//! 1. The client sends the token from `Attach` and its memfds; a resuming client also passes the
//!    job's segment.
//! 2. The service passes the job's descriptors, or replies with an error text.
//! 3. A resuming client confirms with one more message.
//! 4. The socket stays open, so that each side detects the other's end. The endpoint requests
//!    direct connections on it, and `direct` passes them.
//!
//! An attached endpoint can also connect to register a memfd, or to obtain one of a local peer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt::set_socket_send_buffer_size;
use tokio::io::Interest;
use tokio::net::UnixStream;
use trunkline_proto::grpc::MemoryExchange;
use trunkline_proto::handoff::{self, ReceivedRequest, Request};
use trunkline_proto::ids::{AreaId, EndpointNumber, JobInstance, MemoryId};
use trunkline_proto::limits::MAX_DIRECT_CONNECTIONS;
use trunkline_proto::shm::{Ending, MemoryFile};

use super::local_listener::LocalListener;
use crate::direct::{DirectBroker, SessionGuard};
use crate::job::{EndpointState, HANDOFF_TIMEOUT, Job, JobRegistry, Session};

const SEGMENT_POLL_PERIOD: Duration = Duration::from_millis(10);
const SESSION_BUFFER_BYTES: usize = 16 << 10;
/// Limits the rate of an endpoint's requests for direct connections.
const REQUEST_PAUSE: Duration = Duration::from_millis(100);

pub(crate) async fn serve_handoffs(
    listener: LocalListener,
    jobs: Arc<JobRegistry>,
    broker: Arc<DirectBroker>,
) {
    loop {
        let (socket, caller, charge) = listener.accept_caller().await;
        let (jobs, broker) = (jobs.clone(), broker.clone());
        tokio::spawn(tokio::time::timeout(HANDOFF_TIMEOUT, async move {
            let socket = Arc::new(socket);
            if let Err(error) = run_handoff(&jobs, &broker, caller.uid, &socket).await {
                let _ = handoff::send(&socket, error.to_string().as_bytes(), &[]);
            }
            // From here on, the endpoint's own charge covers the socket.
            drop(charge);
        }));
    }
}

async fn run_handoff(
    jobs: &JobRegistry,
    broker: &Arc<DirectBroker>,
    uid: u32,
    socket: &Arc<UnixStream>,
) -> io::Result<()> {
    let ReceivedRequest { request, memories, segment } =
        socket.async_io(Interest::READABLE, || handoff::receive_request(socket)).await?;
    match request {
        Request::Attach(token) => {
            attach_endpoint(jobs, broker, uid, socket, &token, memories, segment).await
        }
        Request::Exchange(MemoryExchange { job, endpoint, requested }) => {
            let job = jobs.get_job(JobInstance(job)).filter(|job| job.key().uid == uid);
            let job = job.ok_or_else(|| io::Error::other(format!("user {uid} has no such job")))?;
            // Holding the segment proves that the caller belongs to the job.
            job.restore_segment(segment)?;
            let number = EndpointNumber(endpoint);
            if !job.lock_state().endpoints().get_state(number).is_some_and(EndpointState::is_member)
            {
                return Err(io::Error::other(format!("endpoint {number} is not attached")));
            }
            job.add_memories(number, memories)?;
            let file = requested
                .map(|memory| job.get_memory(AreaId(memory.area), MemoryId(memory.id)))
                .transpose()?;
            handoff::send(socket, &[], file.as_deref().map(AsFd::as_fd).as_slice())
        }
    }
}

async fn attach_endpoint(
    jobs: &JobRegistry,
    broker: &Arc<DirectBroker>,
    uid: u32,
    socket: &Arc<UnixStream>,
    token: &[u8],
    memories: Vec<MemoryFile>,
    segment: Option<MemoryFile>,
) -> io::Result<()> {
    let invalid_token = || io::Error::other("the token is unknown, used or expired");
    let send_descriptors = |descriptors: &[BorrowedFd]| handoff::send(socket, &[], descriptors);
    loop {
        let (job, number) = jobs.find_by_token(uid, token).ok_or_else(invalid_token)?;
        let get_state = || job.lock_state().endpoints().get_state(number);
        let task = run_session(socket.clone(), broker.clone(), job.clone(), number);
        let session = Session { socket: socket.clone(), task };
        match get_state() {
            Some(EndpointState::Reserved) if job.lock_state().segment().is_some() => {
                job.add_memories(number, memories)?;
                return job.activate_endpoint(number, session, send_descriptors);
            }
            // A new rank of a job that was bootstrapping at a restart: the others have the segment.
            Some(EndpointState::Reserved) => tokio::time::sleep(SEGMENT_POLL_PERIOD).await,
            Some(EndpointState::ResumePending) => {
                job.restore_segment(segment)?;
                // Its own segment may record that it has ended.
                job.end_endpoint_if_recorded(number);
                get_state().ok_or_else(invalid_token)?;
                job.add_memories(number, memories)?;
                let attempt = job.begin_resume(number, send_descriptors)?;
                receive_message(socket).await?;
                return job.complete_resume(attempt, session);
            }
            _ => return Err(invalid_token()),
        }
    }
}

/// Serves the session socket of an attached endpoint, and returns how the endpoint ended. The job
/// drops this future if the endpoint ends for another reason.
async fn run_session(
    socket: Arc<UnixStream>,
    broker: Arc<DirectBroker>,
    job: Arc<Job>,
    number: EndpointNumber,
) -> Ending {
    // This bounds the descriptors that an endpoint can leave unread.
    let _ = set_socket_send_buffer_size(&socket, SESSION_BUFFER_BYTES);
    let Some(session) = broker.add_session(&job, number, socket.clone()) else {
        return Ending::Died;
    };
    let _ = serve_direct_requests(&socket, &session).await;
    Ending::Died
}

/// Fails at EOF, or if the client sends anything but a request for a direct connection.
async fn serve_direct_requests(socket: &UnixStream, session: &SessionGuard) -> io::Result<()> {
    loop {
        for _ in 0..MAX_DIRECT_CONNECTIONS {
            let receive_request = || handoff::receive_direct_request(socket);
            session.request_connection(
                socket.async_io(Interest::READABLE, receive_request).await?.id(),
            );
        }
        tokio::time::sleep(REQUEST_PAUSE).await;
    }
}

async fn receive_message(socket: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    socket.async_io(Interest::READABLE, || handoff::receive(socket)).await
}
