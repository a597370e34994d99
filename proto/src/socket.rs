//! Where a service's Unix sockets are.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

/// The socket of the node's own service.
pub const SYSTEM_SOCKET: &str = "/run/trunkline/trunkline.sock";
/// The longest path that fits in a `sockaddr_un`.
const MAX_PATH_BYTES: usize = 107;

/// The socket of a service that this user runs, if the user has a runtime directory.
pub fn get_user_socket() -> Option<PathBuf> {
    let directory =
        std::env::var_os("XDG_RUNTIME_DIR").filter(|directory| !directory.is_empty())?;
    Some(Path::new(&directory).join("trunkline/trunkline.sock"))
}

/// The socket that clients use: `TRUNKLINE_SOCKET`, the user's own service's, or else the node's.
pub fn find_socket() -> PathBuf {
    let configured_path = std::env::var_os("TRUNKLINE_SOCKET").filter(|path| !path.is_empty());
    configured_path
        .map(PathBuf::from)
        .or_else(|| get_user_socket().filter(|path| path.exists()))
        .unwrap_or_else(|| SYSTEM_SOCKET.into())
}

/// The socket beside `socket` on which descriptors are handed over.
pub fn get_handoff_socket(socket: &Path) -> PathBuf {
    append_suffix(socket, ".fds")
}

/// The journal beside `socket`. It exists while the node has jobs, also during a restart.
pub fn get_journal_path(socket: &Path) -> PathBuf {
    append_suffix(socket, ".journal")
}

/// The file beside `socket` whose name has `suffix` added.
pub fn append_suffix(socket: &Path, suffix: &str) -> PathBuf {
    let mut path = socket.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// Calls `bind` or `connect` with `path`, or with a shorter name for it if it is too long.
pub fn with_short_path<T>(
    path: &Path,
    operation: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(directory), Some(name)) if path.as_os_str().len() > MAX_PATH_BYTES => {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let directory = File::from(rustix::fs::open(directory, flags, Mode::empty())?);
            operation(
                &Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name),
            )
        }
        _ => operation(path),
    }
}
