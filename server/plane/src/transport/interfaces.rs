//! A pattern that selects network addresses, for the peer port and for RoCE.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

/// Some of a node's network addresses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Interfaces {
    /// Those of the interface with this name. A final `*` stands for any ending.
    Named(String),
    /// Those in a subnet.
    Subnet(IpNet),
}

impl Interfaces {
    /// Whether `address`, on the interface `name`, is among them.
    pub fn matches_address(&self, name: &str, address: IpAddr) -> bool {
        match self {
            Self::Named(pattern) => {
                pattern.strip_suffix('*').map_or(name == pattern, |prefix| name.starts_with(prefix))
            }
            Self::Subnet(subnet) => subnet.contains(&address),
        }
    }
}

impl FromStr for Interfaces {
    type Err = ipnet::AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse::<IpAddr>() {
            Ok(address) => Ok(Self::Subnet(address.into())),
            Err(_) if text.contains('/') => text.parse().map(Self::Subnet),
            Err(_) => Ok(Self::Named(text.into())),
        }
    }
}

impl fmt::Display for Interfaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(pattern) => pattern.fmt(f),
            Self::Subnet(subnet) => subnet.fmt(f),
        }
    }
}
