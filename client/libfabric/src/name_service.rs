//! Maps a host and a port, the `node` and `service` of `fi_getinfo`, to an endpoint's address.
//!
//! An endpoint whose source address names a port listens on it, and answers each TCP connection
//! with its address. `fi_av_insert` makes that query. No message passes through the port.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use trunkline::Address;
use trunkline::raw::LibraryThread;

use crate::abi::*;
use crate::error::{ErrorCode, Result, print_diagnostic, require};

pub type AddressBytes = [u8; size_of::<Address>()];

/// The first byte of an encoded [`ServiceName`]. That of an [`Address`] is a format version.
const NAME_MARKER: u8 = 0xff;
/// How long a query waits for an endpoint that has not started to listen.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(20);

/// A host and a port. Port 0 names no endpoint.
#[derive(Clone, Copy)]
pub struct ServiceName(SocketAddr);

impl ServiceName {
    pub const UNSPECIFIED: Self = Self(SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0));

    /// `flags` are those of `fi_getinfo`. Fails with `FI_ENODATA`.
    pub fn resolve(node: Option<&str>, service: Option<&str>, flags: u64) -> Result<Self> {
        let port = service.map_or(Ok(0), str::parse::<u16>).or(Err(ErrorCode(FI_ENODATA)))?;
        let node = node.unwrap_or(if flags & FI_SOURCE != 0 { "0.0.0.0" } else { "127.0.0.1" });
        require(flags & FI_NUMERICHOST == 0 || node.parse::<IpAddr>().is_ok(), FI_ENODATA)?;
        // IPv4 first, as an endpoint without a `node` listens on that.
        let sockets = (node, port).to_socket_addrs().into_iter().flatten();
        sockets.min_by_key(SocketAddr::is_ipv6).map(Self).ok_or(ErrorCode(FI_ENODATA))
    }

    pub fn to_bytes(self) -> AddressBytes {
        let (mut bytes, text) = ([0; size_of::<Address>()], self.0.to_string());
        bytes[0] = NAME_MARKER;
        bytes[1..][..text.len()].copy_from_slice(text.as_bytes());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let text = std::str::from_utf8(bytes.strip_prefix(&[NAME_MARKER])?).ok()?;
        text.trim_end_matches('\0').parse().ok().map(Self)
    }

    /// Returns the address of the endpoint that listens under this name.
    pub fn query_address(self) -> Result<Address> {
        require(self.0.port() != 0, FI_EINVAL)?;
        let deadline = Instant::now() + QUERY_TIMEOUT;
        let result = loop {
            match self.try_query() {
                Err(error)
                    if error.kind() == io::ErrorKind::ConnectionRefused
                        && Instant::now() < deadline =>
                {
                    std::thread::sleep(RETRY_DELAY);
                }
                result => break result,
            }
        };
        result.map_err(|error| {
            print_diagnostic(format_args!("cannot get an endpoint's address from {self}: {error}"));
            ErrorCode(FI_EADDRNOTAVAIL)
        })
    }

    fn try_query(self) -> io::Result<Address> {
        let mut stream = TcpStream::connect_timeout(&self.0, QUERY_TIMEOUT)?;
        stream.set_read_timeout(Some(QUERY_TIMEOUT))?;
        let mut bytes = [0; size_of::<Address>()];
        stream.read_exact(&mut bytes)?;
        Address::from_bytes(&bytes).map_err(io::Error::other)
    }

    /// Answers queries with `address`. Returns `None` if this name has no port.
    pub fn publish_address(self, address: Address) -> Result<Option<NameListener>> {
        if self.0.port() == 0 {
            return Ok(None);
        }
        NameListener::start(self.0, address)
            .map(Some)
            .map_err(|error| ErrorCode(error.raw_os_error().unwrap_or(FI_EIO)))
    }
}

impl std::fmt::Display for ServiceName {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Dropping it frees the port.
pub struct NameListener {
    socket: Arc<TcpListener>,
    /// A forked child shares the socket with its parent, and must not shut it down.
    process_id: u32,
}

impl NameListener {
    fn start(socket_address: SocketAddr, address: Address) -> io::Result<Self> {
        let socket = Arc::new(TcpListener::bind(socket_address)?);
        let thread_socket = socket.clone();
        LibraryThread::spawn(move || {
            for stream in thread_socket.incoming() {
                match stream {
                    // The address fits in an empty socket buffer, so the write cannot block.
                    Ok(mut stream) => drop(stream.write_all(&address.to_bytes())),
                    // The socket has been shut down.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Err(_) => std::thread::sleep(RETRY_DELAY),
                }
            }
        })?;
        Ok(Self { socket, process_id: std::process::id() })
    }
}

impl Drop for NameListener {
    fn drop(&mut self) {
        if self.process_id == std::process::id() {
            // It fails only for a socket that is not listening.
            let _ = rustix::net::shutdown(&*self.socket, rustix::net::Shutdown::Both);
        }
    }
}
