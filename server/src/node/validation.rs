//! Validation of the request fields that several components receive.

use std::net::IpAddr;

use tonic::Status;
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::address::Address;
use trunkline_proto::limits::MAX_NAME_BYTES;

pub(crate) fn check_version(sender: &str, version: u32) -> Result<(), Status> {
    if version == u32::from(FORMAT_VERSION) {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "{sender} has format version {version}, but the service (release {}) has {FORMAT_VERSION}",
        env!("CARGO_PKG_VERSION"),
    )))
}

pub(crate) fn check_name(field: &str, name: &str) -> Result<(), Status> {
    let len = name.len();
    if (1..=MAX_NAME_BYTES).contains(&len) {
        return Ok(());
    }
    Err(Status::invalid_argument(format!("{field} has 1 to {MAX_NAME_BYTES} bytes, not {len}")))
}

pub(crate) fn parse_address(bytes: &[u8]) -> Result<Address, Status> {
    Address::from_bytes(bytes).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// A node as a user names it: HOST or HOST:PORT.
#[derive(Debug, PartialEq)]
pub(crate) struct HostAndPort<'a> {
    pub host: &'a str,
    pub port: Option<u16>,
}

impl<'a> HostAndPort<'a> {
    pub(crate) fn parse(text: &'a str) -> Result<Self, Status> {
        let is_ip_literal = text.ends_with(']') || text.parse::<IpAddr>().is_ok();
        let (host, port) = match text.rsplit_once(':').filter(|_| !is_ip_literal) {
            Some((host, port)) => (host, port.parse().map(Some)),
            None => (text, Ok(None)),
        };
        match port {
            Ok(port) if host.len() <= MAX_NAME_BYTES => {
                Ok(Self { host: host.trim_matches(['[', ']']), port })
            }
            _ => Err(Status::invalid_argument(format!(
                "a node is HOST or HOST:PORT of at most {MAX_NAME_BYTES} bytes, not \"{:.64}\"",
                text.escape_debug().to_string()
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_parses_with_or_without_port() {
        for (text, host, port) in [
            ("n1", "n1", None),
            ("n1.site:80", "n1.site", Some(80)),
            ("fd00::1", "fd00::1", None),
            ("[fd00::1]", "fd00::1", None),
            ("[fd00::1]:80", "fd00::1", Some(80)),
        ] {
            assert_eq!(HostAndPort::parse(text).unwrap(), HostAndPort { host, port });
        }
        assert!(HostAndPort::parse("n1:http").is_err());
    }
}
