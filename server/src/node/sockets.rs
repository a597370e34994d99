//! The lock on the service's socket path, and an accept loop that does not spin.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{Access, FlockOperation, Mode, OFlags};
use tokio::net::UnixListener;
use trunkline_proto::socket::{
    SYSTEM_SOCKET, append_suffix, get_handoff_socket, get_journal_path, get_user_socket,
    with_short_path,
};

/// A service that was just killed holds its lock until the kernel has freed its memory.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Exclusive ownership of one socket path. Dropping it removes the files.
pub(crate) struct SocketLock {
    socket: PathBuf,
    _lock: File,
}

impl SocketLock {
    /// Locks `socket`, unless a running service holds its lock.
    pub(crate) fn acquire(socket: &Path) -> io::Result<Self> {
        let socket = std::path::absolute(socket)?;
        let (Some(directory), Some(name)) = (socket.parent(), socket.file_name()) else {
            return Err(io::ErrorKind::IsADirectory.into());
        };
        fs::create_dir_all(directory)?;
        // The node's identity comes from this path, so it must be canonical.
        let socket = directory.canonicalize()?.join(name);
        if fs::symlink_metadata(&socket).is_ok_and(|metadata| !metadata.file_type().is_socket()) {
            return Err(io::Error::other("something that is not a socket has that name"));
        }
        let (path, start) = (append_suffix(&socket, ".lock"), Instant::now());
        while start.elapsed() < LOCK_TIMEOUT {
            let flags = OFlags::CREATE | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let lock = File::from(rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR)?);
            // A service that stops unlinks the file that it had locked.
            if rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive).is_ok()
                && lock.metadata()?.nlink() > 0
            {
                return Ok(Self { socket, _lock: lock });
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Err(io::Error::new(io::ErrorKind::AddrInUse, "another service is running there"))
    }

    pub(crate) fn socket(&self) -> &Path {
        &self.socket
    }

    pub(crate) fn get_journal_path(&self) -> PathBuf {
        get_journal_path(&self.socket)
    }

    pub(crate) fn get_liveness_directory(&self) -> PathBuf {
        append_suffix(&self.socket, ".endpoints")
    }

    /// Listens for hand-offs and for gRPC, in that order, as clients need the first after the
    /// other.
    pub(crate) fn listen(&self) -> io::Result<[UnixListener; 2]> {
        let bind_socket = |path: &Path| {
            let _ = fs::remove_file(path);
            let listener = with_short_path(path, |path| UnixListener::bind(path))?;
            // Callers are identified by their credentials. The directory's mode can exclude users.
            fs::set_permissions(path, PermissionsExt::from_mode(0o666)).map(|()| listener)
        };
        Ok([bind_socket(&get_handoff_socket(&self.socket))?, bind_socket(&self.socket)?])
    }
}

impl Drop for SocketLock {
    fn drop(&mut self) {
        for path in
            [&self.socket, &get_handoff_socket(&self.socket), &append_suffix(&self.socket, ".lock")]
        {
            let _ = fs::remove_file(path);
        }
    }
}

/// The node's socket if this user may create it, or else the user's own.
pub(crate) fn get_default_socket() -> PathBuf {
    let directory =
        Path::new(SYSTEM_SOCKET).ancestors().skip(1).find(|directory| directory.exists());
    let is_writable =
        directory.is_some_and(|directory| rustix::fs::access(directory, Access::WRITE_OK).is_ok());
    get_user_socket().filter(|_| !is_writable).unwrap_or_else(|| SYSTEM_SOCKET.into())
}

/// Accepts a connection. `accept` fails immediately when out of descriptors, so retries are
/// delayed.
pub(crate) async fn accept_with_retry<T, A, F>(accept: impl Fn() -> F) -> T
where
    F: Future<Output = io::Result<(T, A)>>,
{
    loop {
        match accept().await {
            Ok((connection, _)) => return connection,
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}
