//! The user at the other end of a TCP connection, if that end is in this network namespace.
//!
//! It is one query of sock_diag(7).

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NO_COOKIE: [u32; 2] = [u32::MAX; 2];

/// `struct nlmsghdr`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MessageHeader {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port_id: u32,
}

/// `struct inet_diag_sockid`. Ports and addresses are the source's and then the destination's.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// A header and `struct inet_diag_req_v2`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Query {
    header: MessageHeader,
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    id: SocketId,
}

/// A header and `struct inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    header: MessageHeader,
    _state: [u8; 4],
    id: SocketId,
    _queues: [u32; 3],
    uid: u32,
    inode: u32,
}

/// The owner of the socket that is connected from `source` to `destination`.
pub(super) fn find_socket_owner(source: SocketAddr, destination: SocketAddr) -> Option<u32> {
    let query = build_query(source, destination);
    let mut buffer = [0; 1024];
    let length = send_query(&query, &mut buffer).ok()?;
    let (reply, _) = Reply::read_from_prefix(&buffer[..length]).ok()?;
    // Without an exact match the kernel answers with a listener on the source's port, which has no
    // destination. A socket that its process has closed has no inode, and may read as root's.
    let is_match = reply.header.kind == SOCK_DIAG_BY_FAMILY && reply.id.ports == query.id.ports;
    (is_match && reply.inode != 0).then_some(reply.uid)
}

fn build_query(source: SocketAddr, destination: SocketAddr) -> Query {
    let encode_address = |socket: SocketAddr| match socket.ip().to_canonical() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    };
    let family = if source.ip().to_canonical().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    Query {
        header: MessageHeader {
            length: size_of::<Query>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            ..MessageHeader::default()
        },
        family: family as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: [0; 2],
        states: u32::MAX,
        id: SocketId {
            ports: [source, destination].map(|socket| socket.port().to_be_bytes()),
            addresses: [source, destination].map(encode_address),
            interface: 0,
            cookie: NO_COOKIE,
        },
    }
}

/// The kernel queues its reply before `send` returns, so this never blocks.
fn send_query(query: &Query, buffer: &mut [u8]) -> io::Result<usize> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    net::send(&socket, query.as_bytes(), SendFlags::empty())?;
    Ok(net::recv(&socket, buffer, RecvFlags::DONTWAIT)?.0)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_an_open_connected_socket_has_an_owner() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let destination = listener.local_addr().unwrap();
        let client = TcpStream::connect(destination).unwrap();
        let (_accepted_stream, source) = listener.accept().unwrap();
        let own_uid = rustix::process::geteuid().as_raw();
        assert_eq!(find_socket_owner(source, destination), Some(own_uid));
        // A remote caller can choose the port of a local listener as its source port.
        assert_eq!(find_socket_owner(destination, ([127, 0, 0, 1], 1).into()), None);
        drop(client);
        assert_eq!(find_socket_owner(source, destination), None);
    }
}
