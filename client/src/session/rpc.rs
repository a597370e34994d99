//! One gRPC call to the node's service, which leaves no connection or thread behind.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use tonic::Code;
use tonic::transport::{Channel, Endpoint};
use trunkline_proto::grpc::node_client::NodeClient;
use trunkline_proto::socket::{get_journal_path, with_short_path};

use super::stream::NoSignalStream;
use crate::{Error, Result};

/// How long the service has to reply, even while thousands of ranks attach.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a caller that has no endpoint, and so no `restart_timeout`, waits for a restart.
const RESTART_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// [`REPLY_TIMEOUT`], or the time until `deadline` if that is shorter. Never zero.
pub(super) fn compute_reply_timeout(deadline: Option<Instant>) -> Duration {
    deadline.map_or(REPLY_TIMEOUT, |deadline| {
        let remaining = deadline.saturating_duration_since(Instant::now());
        remaining.clamp(Duration::from_millis(1), REPLY_TIMEOUT)
    })
}

/// Connects to one of the service's sockets.
pub(super) fn connect(socket: &Path) -> Result<UnixStream> {
    connect_before(socket, None)
}

/// Like [`connect`], but fails if the service's queue of connections is full at `deadline`.
pub(super) fn connect_before(socket: &Path, deadline: Option<Instant>) -> Result<UnixStream> {
    connect_socket(socket, SocketFlags::empty(), deadline)
}

/// Like [`connect`], but fails if the service's queue of connections is full.
pub(super) fn connect_without_blocking(socket: &Path) -> Result<UnixStream> {
    connect_socket(socket, SocketFlags::NONBLOCK, None)
}

fn connect_socket(
    socket: &Path,
    flags: SocketFlags,
    deadline: Option<Instant>,
) -> Result<UnixStream> {
    let connect_path = |path: &Path| {
        let flags = flags | SocketFlags::CLOEXEC;
        let stream = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        if deadline.is_some() {
            set_socket_timeout(&stream, Timeout::Send, Some(compute_reply_timeout(deadline)))?;
        }
        let address = SocketAddrUnix::new(path)?;
        rustix::io::retry_on_intr(|| rustix::net::connect(&stream, &address))?;
        Ok(stream.into())
    };
    with_short_path(socket, connect_path).map_err(|error| convert_connect_error(socket, error))
}

fn convert_connect_error(socket: &Path, error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NotRunning(socket.into()),
        ErrorKind::PermissionDenied => Error::NoPermission(socket.into()),
        _ => Error::system("connect to the Trunkline service")(error),
    }
}

/// Runs `exchange` on a connection to `socket`, and again if the service ends during it or is
/// being restarted under other jobs.
pub(crate) fn retry_during_restart<T>(
    socket: &Path,
    exchange: impl FnMut(UnixStream) -> Result<T>,
) -> Result<T> {
    retry_before(socket, None, exchange)
}

/// Like [`retry_during_restart`], but a failure at or after `deadline` is [`Error::TimedOut`].
pub(super) fn retry_before<T>(
    socket: &Path,
    deadline: Option<Instant>,
    mut exchange: impl FnMut(UnixStream) -> Result<T>,
) -> Result<T> {
    let (start, mut has_connected) = (Instant::now(), false);
    loop {
        let stream = connect_before(socket, deadline).inspect(|_| has_connected = true);
        match stream.and_then(&mut exchange) {
            Err(_) if deadline.is_some_and(|deadline| Instant::now() >= deadline) => {
                return Err(Error::TimedOut);
            }
            Err(Error::NotRunning(_) | Error::ServiceLost(_))
                if start.elapsed() < RESTART_TIMEOUT
                    && (has_connected || get_journal_path(socket).exists()) =>
            {
                std::thread::sleep(RETRY_INTERVAL);
            }
            result => return result,
        }
    }
}

/// Makes one call over `stream`.
pub(super) fn call_service<Reply: Send>(
    stream: UnixStream,
    request: impl AsyncFnOnce(NodeClient<Channel>) -> tonic::Result<tonic::Response<Reply>> + Send,
) -> Result<Reply> {
    call_with_timeout(stream, REPLY_TIMEOUT, request)
}

pub(super) fn call_with_timeout<Reply: Send>(
    stream: UnixStream,
    timeout: Duration,
    request: impl AsyncFnOnce(NodeClient<Channel>) -> tonic::Result<tonic::Response<Reply>> + Send,
) -> Result<Reply> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(Error::system("call the Trunkline service"))?.block_on(async {
            let client = NodeClient::new(open_channel(stream, timeout).await?);
            request(client).await.map(tonic::Response::into_inner).map_err(convert_status)
        })
    };
    if tokio::runtime::Handle::try_current().is_err() {
        return run();
    }
    // One runtime cannot run inside another.
    std::thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

async fn open_channel(stream: UnixStream, timeout: Duration) -> Result<Channel> {
    let mut stream = Some(stream);
    let connector = tower::service_fn(move |_| {
        let stream = stream.take().ok_or(io::Error::from(ErrorKind::ConnectionReset));
        std::future::ready(stream.and_then(|stream| {
            stream.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(stream).map(NoSignalStream).map(TokioIo::new)
        }))
    });
    let endpoint = Endpoint::from_static("http://localhost").timeout(timeout);
    let channel = endpoint.connect_with_connector(connector).await;
    channel.map_err(|error| Error::ServiceLost(format!("it disconnected: {error}")))
}

fn convert_status(status: tonic::Status) -> Error {
    let text = status.message().to_owned();
    // Only a status that this side created, from a broken connection, has a source.
    if std::error::Error::source(&status).is_some() {
        return Error::ServiceLost(format!("it did not reply: {text}"));
    }
    match status.code() {
        Code::FailedPrecondition => Error::Incompatible(text),
        Code::NotFound => Error::NotFound(text),
        _ => Error::Refused(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_mismatch_is_incompatible_error_with_service_text() {
        let error = convert_status(tonic::Status::failed_precondition("99 against 1"));
        assert_eq!(error.to_string(), "incompatible version: 99 against 1");
        assert!(matches!(convert_status(tonic::Status::aborted("draining")), Error::Refused(_)));
    }
}
