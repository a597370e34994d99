//! An endpoint's address: who it is, and how to reach its node.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::ids::{EndpointId, EndpointNumber, JobInstance, NodeId};
use crate::{FORMAT_VERSION, Malformed};

/// The length of an [`Address`].
pub const ADDRESS_BYTES: usize = 64;
const HOST_BYTES: usize = 40;

/// Where a node's `Peer` service listens: a port, and the node's best IP addresses in order.
///
/// A node without a cluster key has the default contact, which lists none.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Contact {
    port: U16,
    /// One bit for each address, lowest first, set for IPv6; then a set bit that ends the list.
    families: u8,
    hosts: [u8; HOST_BYTES],
}

impl Contact {
    /// Takes each of `hosts` that still fits: seven IPv4 addresses, or two of each family.
    pub fn new(port: u16, hosts: impl IntoIterator<Item = IpAddr>) -> Self {
        let mut contact = Self { port: port.into(), ..Self::default() };
        let (mut count, mut used_bytes) = (0, 0);
        for host in hosts {
            let octets = match host {
                IpAddr::V4(host) => host.octets().to_vec(),
                IpAddr::V6(host) => host.octets().to_vec(),
            };
            if count < u8::BITS - 1 && used_bytes + octets.len() <= HOST_BYTES {
                contact.hosts[used_bytes..][..octets.len()].copy_from_slice(&octets);
                contact.families |= u8::from(host.is_ipv6()) << count;
                count += 1;
                used_bytes += octets.len();
            }
        }
        contact.families |= 1 << count;
        contact
    }

    /// The socket addresses to connect to, best first.
    pub fn sockets(&self) -> impl Iterator<Item = SocketAddr> + '_ {
        let mut remaining_bytes = &self.hosts[..];
        (0..self.families.checked_ilog2().unwrap_or(0)).map_while(move |index| {
            let host;
            (host, remaining_bytes) = if self.families >> index & 1 == 1 {
                remaining_bytes
                    .split_first_chunk::<16>()
                    .map(|(host, remaining_bytes)| (IpAddr::from(*host), remaining_bytes))?
            } else {
                remaining_bytes
                    .split_first_chunk::<4>()
                    .map(|(host, remaining_bytes)| (IpAddr::from(*host), remaining_bytes))?
            };
            Some(SocketAddr::new(host, self.port.get()))
        })
    }
}

impl Default for Contact {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl fmt::Debug for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.sockets()).finish()
    }
}

/// Names one endpoint to any other of the same user.
///
/// It can be passed around by any means, as 64 bytes, and survives a restart of the service.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Address {
    format: u8,
    contact: Contact,
    number: U32,
    node: U64,
    job: U64,
}

impl Address {
    /// The address of `id`, whose node answers at `contact`.
    pub fn new(id: EndpointId, contact: Contact) -> Self {
        Self {
            format: FORMAT_VERSION,
            contact,
            number: id.number.0.into(),
            node: id.node.0.into(),
            job: id.job.0.into(),
        }
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Malformed> {
        let address = Self::read_from_bytes(bytes)
            .map_err(|_| Malformed::new("the length of an address", bytes.len()))?;
        if address.format != FORMAT_VERSION {
            return Err(Malformed::new("the format version of an address", address.format));
        }
        Ok(address)
    }

    /// The address as bytes.
    pub fn to_bytes(&self) -> [u8; ADDRESS_BYTES] {
        zerocopy::transmute!(*self)
    }

    /// The address as 128 hexadecimal digits, which [`str::parse`] reads. `Display` gives a shorter
    /// description for messages.
    pub fn to_text(&self) -> String {
        hex::encode(self.to_bytes())
    }

    /// The endpoint that it names.
    pub fn id(&self) -> EndpointId {
        EndpointId {
            node: NodeId(self.node.get()),
            job: JobInstance(self.job.get()),
            number: EndpointNumber(self.number.get()),
        }
    }

    /// How to reach its node.
    pub fn contact(&self) -> Contact {
        self.contact
    }

    /// The address of another endpoint of the same job and node.
    #[must_use]
    pub fn with_number(self, number: EndpointNumber) -> Self {
        Self { number: number.0.into(), ..self }
    }
}

impl FromStr for Address {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let build_error =
            |_| Malformed::new("an address that is not hexadecimal, of length", text.len());
        Self::from_bytes(&hex::decode(text.trim()).map_err(build_error)?)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.id();
        match self.contact.sockets().next() {
            Some(socket) => write!(f, "endpoint {} at {socket}", id.number),
            None => write!(f, "endpoint {} on node {}", id.number, id.node),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Address").field(&self.id()).field(&self.contact).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contact_keeps_fitting_hosts_in_order() {
        let hosts = ["fd00::1", "10.0.0.1", "fd00::2", "fd00::3", "10.0.0.2", "10.0.0.3"];
        let contact = Contact::new(7470, hosts.map(|host| host.parse().unwrap()));
        assert_eq!(
            format!("{contact:?}"),
            "[[fd00::1]:7470, 10.0.0.1:7470, [fd00::2]:7470, 10.0.0.2:7470]"
        );
        assert_eq!(Contact::default().sockets().count(), 0);
    }

    #[test]
    fn address_round_trips_and_rejects_invalid_bytes() {
        let id = EndpointId { node: NodeId(1), job: JobInstance(2), number: EndpointNumber(3) };
        let address = Address::new(id, Contact::new(1, ["::1".parse().unwrap()]));
        assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap().id(), id);
        assert_eq!(address.to_text().parse::<Address>().unwrap(), address);
        assert!(address.to_string().parse::<Address>().is_err());
        assert!(Address::from_bytes(&[0; ADDRESS_BYTES]).is_err());
        assert!(Address::from_bytes(&address.to_bytes()[1..]).is_err());
    }
}
