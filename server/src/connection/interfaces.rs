//! Which of this node's addresses other nodes are told to dial, and in which order.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use trunkline_proto::address::Contact;

use crate::config::{Config, Interfaces};

/// Bridges that are private to a node, and often have the same address on all of them.
const PRIVATE_BRIDGES: [&str; 7] = ["docker", "br-", "virbr", "podman", "cni", "lxcbr", "lxdbr"];

/// One address of an interface that is up.
struct Candidate {
    name: String,
    address: IpAddr,
    megabits_per_second: u32,
}

impl Candidate {
    fn list_all() -> io::Result<Vec<Self>> {
        use if_addrs::IfOperStatus::{Down, LowerLayerDown};
        // A link-local IPv6 address cannot be dialled without the caller's own interface.
        let usable_interfaces = if_addrs::get_if_addrs()?.into_iter().filter(|interface| {
            let is_scoped = interface.ip().is_ipv6() && interface.is_link_local();
            !is_scoped && !matches!(interface.oper_status, Down | LowerLayerDown)
        });
        let candidates = usable_interfaces.map(|interface| {
            let speed = Path::new("/sys/class/net").join(&interface.name).join("speed");
            let speed = std::fs::read_to_string(speed).unwrap_or_default();
            let megabits_per_second = speed.trim().parse().unwrap_or(0);
            Self { address: interface.ip(), name: interface.name, megabits_per_second }
        });
        Ok(candidates.collect())
    }
}

/// The contact of a service whose peer port is bound to `bound_address`.
pub(crate) fn choose_contact(config: &Config, bound_address: SocketAddr) -> io::Result<Contact> {
    let port = config.advertise_port.unwrap_or(bound_address.port());
    if !config.advertise_addresses.is_empty() {
        return Ok(Contact::new(port, config.advertise_addresses.iter().copied()));
    }
    if !bound_address.ip().is_unspecified() {
        return Ok(Contact::new(port, [bound_address.ip()]));
    }
    let mut candidates = Candidate::list_all()?;
    candidates.retain(|candidate| bound_address.is_ipv6() || candidate.address.is_ipv4());
    choose_addresses(config, &candidates).map(|hosts| Contact::new(port, hosts))
}

fn choose_addresses(config: &Config, candidates: &[Candidate]) -> io::Result<Vec<IpAddr>> {
    let find_index = |list: &[Interfaces], candidate: &Candidate| {
        list.iter().position(|pattern| pattern.matches_address(&candidate.name, candidate.address))
    };
    let mut selected_candidates: Vec<_> = candidates
        .iter()
        .filter(|interface| {
            config.interfaces.is_empty() || find_index(&config.interfaces, interface).is_some()
        })
        .filter(|interface| find_index(&config.exclude_interfaces, interface).is_none())
        .collect();
    if config.interfaces.is_empty()
        && selected_candidates.iter().any(|interface| !interface.address.is_loopback())
    {
        selected_candidates.retain(|interface| !interface.address.is_loopback());
    }
    selected_candidates.sort_by_key(|interface| {
        (
            find_index(&config.interfaces, interface),
            PRIVATE_BRIDGES.iter().any(|prefix| interface.name.starts_with(prefix)),
            Reverse(interface.megabits_per_second),
            interface.address.is_ipv6(),
        )
    });
    if selected_candidates.is_empty() {
        let available_names: Vec<_> = candidates
            .iter()
            .map(|candidate| format!("{} {}", candidate.name, candidate.address))
            .collect();
        return Err(io::Error::other(format!(
            "interfaces and exclude_interfaces leave none of this node's addresses: {}",
            available_names.join(", ")
        )));
    }
    Ok(selected_candidates.iter().map(|interface| interface.address).collect())
}

/// Whether `address` is one of this node's.
pub(super) fn is_local(address: IpAddr) -> bool {
    address.is_loopback()
        || if_addrs::get_if_addrs()
            .is_ok_and(|list| list.iter().any(|interface| interface.ip() == address))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose_with(settings: &[(&str, &str)]) -> Result<String, String> {
        let interfaces = [
            ("lo", "127.0.0.1", 0),
            ("docker0", "172.17.0.1", 100_000),
            ("eth0", "2001:db8::5", 1000),
            ("eth0", "192.0.2.5", 1000),
            ("ib0", "10.1.0.5", 100_000),
        ];
        let candidates = interfaces.map(|(name, address, megabits_per_second)| Candidate {
            name: name.into(),
            address: address.parse().unwrap(),
            megabits_per_second,
        });
        let mut config = Config::default();
        settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
        let hosts = choose_addresses(&config, &candidates).map_err(|error| error.to_string())?;
        Ok(hosts.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn addresses_are_sorted_by_speed_with_container_bridges_last() {
        assert_eq!(choose_with(&[]).unwrap(), "10.1.0.5 192.0.2.5 2001:db8::5 172.17.0.1");
    }

    #[test]
    fn interfaces_are_included_and_excluded_by_name_or_subnet() {
        assert_eq!(
            choose_with(&[("interfaces", "192.0.2.0/24, ib*")]).unwrap(),
            "192.0.2.5 10.1.0.5"
        );
        let filtered_addresses = choose_with(&[("exclude_interfaces", "docker0,10.0.0.0/8,::/0")]);
        assert_eq!(filtered_addresses.unwrap(), "192.0.2.5");
        assert!(choose_with(&[("interfaces", "ib1")]).unwrap_err().contains("ib0 10.1.0.5"));
    }
}
