//! The service's descriptor of a direct connection. The service never reads or writes it.
#![allow(unsafe_code)]

use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::net::{connect_unspec, sockopt};
use socket2::{SockFilter, SockRef};

use crate::transport::tcp::{self, SocketSample};

/// How long written data or a keepalive probe may stay unacknowledged, or unread behind a full
/// receive buffer, before the kernel ends the connection.
const STALL_TIMEOUT: Duration = Duration::from_secs(4);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct DirectSocket(TcpStream);

impl DirectSocket {
    /// Prepares `stream` to be passed to an endpoint.
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        tcp::configure_socket(&stream)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_INTERVAL)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
        sockopt::set_tcp_user_timeout(&stream, STALL_TIMEOUT.as_millis() as u32)?;
        lock_to_peer(&stream)?;
        Ok(Self(stream))
    }

    /// It can block while the endpoint holds the socket's lock.
    pub(super) fn read_sample(&self) -> SocketSample {
        SocketSample::read(&self.0)
    }

    /// Ends the connection for every holder of the socket, and discards its unsent data.
    pub(super) fn reset_connection(&self) {
        // Some kernels refuse to disconnect a socket on which a thread is blocked.
        match connect_unspec(&self.0) {
            Ok(()) => self.disable_linger(),
            Err(_) => self.shut_down(),
        }
    }

    /// Ends the connection for every holder of the socket. Data that has arrived stays readable.
    pub(super) fn shut_down(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
        self.disable_linger();
    }

    /// The endpoint may have set a timeout for which the last `close` would block.
    fn disable_linger(&self) {
        let _ = sockopt::set_socket_linger(&self.0, Some(Duration::ZERO));
    }
}

impl AsFd for DirectSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Makes `stream` drop every packet that is not of its current connection, permanently.
///
/// Any holder can disconnect a TCP socket and connect it elsewhere. This one belongs to the service's
/// user and network namespace, so its endpoint could otherwise reach the metrics port as that user.
fn lock_to_peer(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream)
        .attach_filter(&build_filter(stream.local_addr()?, stream.peer_addr()?))?;
    let (is_locked, len) = (1 as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of `is_locked`.
    let result = unsafe {
        let value = std::ptr::from_ref(&is_locked).cast();
        libc::setsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_LOCK_FILTER, value, len)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A classic BPF program that compares a packet's ports and source address.
fn build_filter(local: SocketAddr, remote: SocketAddr) -> Vec<SockFilter> {
    const LOAD_WORD: u16 = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16;
    const JUMP_IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
    const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;
    let (source_offset, source) = match remote.ip().to_canonical() {
        IpAddr::V4(address) => (12, address.octets().to_vec()),
        IpAddr::V6(address) => (8, address.octets().to_vec()),
    };
    // Offset zero is the TCP header.
    let ports = (0, u32::from(remote.port()) << 16 | u32::from(local.port()));
    let source_words = source.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word));
    let source_offsets = ((libc::SKF_NET_OFF + source_offset) as u32..).step_by(size_of::<u32>());
    let checks = source_offsets.zip(source_words).chain([ports]).flat_map(|(offset, expected)| {
        [
            SockFilter::new(LOAD_WORD, 0, 0, offset),
            SockFilter::new(JUMP_IF_EQUAL, 1, 0, expected),
            SockFilter::new(RETURN, 0, 0, 0),
        ]
    });
    checks.chain([SockFilter::new(RETURN, 0, 0, u32::MAX)]).collect()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;

    use super::*;

    /// A connection on loopback: the service's end, a copy of that, and the other end.
    fn connect_pair(host: &str) -> io::Result<(DirectSocket, TcpStream, TcpStream)> {
        let listener = TcpListener::bind((host, 0))?;
        let stream = TcpStream::connect(listener.local_addr()?)?;
        let copy = stream.try_clone()?;
        let socket = DirectSocket::new(stream)?;
        copy.set_nonblocking(false)?;
        Ok((socket, copy, listener.accept()?.0))
    }

    #[test]
    fn sample_counts_the_traffic_of_a_copy_until_the_reset() {
        let pairs = [Some(connect_pair("127.0.0.1").unwrap()), connect_pair("::1").ok()];
        for (socket, mut copy, mut remote) in pairs.into_iter().flatten() {
            let initial = socket.read_sample();
            copy.write_all(&[1; 100]).unwrap();
            remote.read_exact(&mut [0; 100]).unwrap();
            remote.write_all(&[2; 30]).unwrap();
            copy.read_exact(&mut [0; 30]).unwrap();
            let sample = socket.read_sample();
            assert!(sample.is_established && !sample.min_round_trip_time.is_zero());
            assert_eq!(sample.sent_bytes - initial.sent_bytes, 100);
            assert_eq!(sample.received_bytes - initial.received_bytes, 30);

            socket.reset_connection();
            assert!(!socket.read_sample().is_established);
            assert!(copy.read(&mut [0]).is_err() && remote.read(&mut [0]).is_err());
        }
    }

    #[test]
    fn received_data_is_readable_after_a_shutdown() {
        let (socket, mut copy, mut remote) = connect_pair("127.0.0.1").unwrap();
        remote.write_all(&[2; 30]).unwrap();
        copy.peek(&mut [0]).unwrap();
        socket.shut_down();
        assert!(copy.write(&[1]).is_err());
        assert_eq!(copy.read(&mut [0; 64]).unwrap(), 30);
    }

    #[test]
    fn socket_cannot_be_connected_to_another_port() {
        let (socket, copy, _remote) = connect_pair("127.0.0.1").unwrap();
        let other_listener = TcpListener::bind("127.0.0.1:0").unwrap();
        socket.reset_connection();
        let copy = SockRef::from(&copy);
        assert!(copy.detach_filter().is_err());
        let _ = copy.take_error();
        let address = other_listener.local_addr().unwrap().into();
        let error = copy.connect_timeout(&address, Duration::from_millis(200)).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }
}
