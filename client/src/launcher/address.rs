//! Whether a host name or an address belongs to this node.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

/// Whether `address` belongs to this node. It sends no packet.
pub fn is_local_address(address: IpAddr) -> bool {
    // The route to a local address has it as its source. `bind` is no test under ip_nonlocal_bind.
    let get_source_address = || {
        let wildcard: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((wildcard, 0))?;
        socket.connect((address, 1))?;
        socket.local_addr()
    };
    address.is_loopback()
        || address.is_unspecified()
        || get_source_address().is_ok_and(|source| source.ip() == address)
}

/// One spelling for the names and addresses of `root`, which has no port: empty for this node.
pub(super) fn canonicalize_root(root: String) -> String {
    let addresses = (root.trim_matches(['[', ']']), 0).to_socket_addrs();
    let addresses: Vec<_> = addresses.into_iter().flatten().collect();
    match addresses[..] {
        _ if addresses.iter().any(|address| is_local_address(address.ip())) => String::new(),
        [SocketAddr::V4(address)] => address.ip().to_string(),
        [SocketAddr::V6(address)] => format!("[{}]", address.ip()),
        // The service tries every address of a name, and repeats a lookup that has failed.
        _ => root,
    }
}
