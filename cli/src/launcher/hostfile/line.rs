//! One line of a host file, without comments: `[^][USER@]HOSTS[:SLOTS][:ADAPTER]... [KEY=VALUE]...`.

use std::net::Ipv6Addr;
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use trunkline::launcher::node_list;

use super::host::{Host, merge_attribute};

/// One host, as one line gives it.
pub struct HostSpec {
    pub host: Host,
    pub slots: u32,
    pub is_excluded: bool,
}

#[derive(Clone, Default)]
struct LineOptions {
    slots: Option<u32>,
    max_slots: Option<u32>,
    user: Option<String>,
    ssh_port: Option<u16>,
}

pub fn parse_line(
    line: &str,
    mut add_host: impl FnMut(HostSpec) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    // Files that were joined with `cat` have byte-order marks in the middle too.
    let line = line.trim_start_matches('\u{feff}');
    let line = trim_around(&trim_around(&trim_around(line, "="), ","), ":");
    let mut is_in_brackets = false;
    let mut is_separator = move |character: char, separator: fn(char) -> bool| {
        is_in_brackets = (is_in_brackets || character == '[') && character != ']';
        !is_in_brackets && separator(character)
    };
    let tokens = line.split(move |character| is_separator(character, char::is_whitespace));
    let mut tokens = tokens.filter(|token| !token.is_empty()).peekable();
    let Some(first_token) = tokens.next() else { return Ok(()) };
    // `n1 4` and `n1 slots 4` are mistakes, and not lists of hosts.
    let is_host = |token: &&str| !token.contains('=') && token.parse::<u64>().is_err();
    let other_hosts = std::iter::from_fn(|| tokens.next_if(is_host));
    let hosts = [first_token].into_iter().chain(other_hosts).collect::<Vec<_>>().join(",");
    let mut options = LineOptions::default();
    tokens.try_for_each(|token| options.set_option(token))?;

    let host_entries = hosts.split(move |character| is_separator(character, |c| c == ','));
    for host_entry in host_entries.filter(|host_entry| !host_entry.is_empty()) {
        parse_item(host_entry, options.clone(), &mut add_host)?;
    }
    Ok(())
}

/// Removes the whitespace around each `separator`.
fn trim_around(text: &str, separator: &str) -> String {
    text.split(separator).map(str::trim).collect::<Vec<_>>().join(separator)
}

fn parse_item(
    host_entry: &str,
    mut options: LineOptions,
    add_host: &mut impl FnMut(HostSpec) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let is_excluded = host_entry.starts_with('^');
    let mut host_entry = host_entry.strip_prefix('^').unwrap_or(host_entry);
    if let Some((user, host_part)) = host_entry.rsplit_once('@') {
        options.set_option(&format!("user={user}"))?;
        host_entry = host_part;
    }
    let (host_entry, suffix) = split_suffix(host_entry);
    suffix.map_or(Ok(()), |suffix| options.set_suffix(suffix))?;
    let names = match parse_ipv6_address(host_entry) {
        Some(address) => vec![address.to_owned()],
        None => expand_host_names(host_entry)?,
    };
    let LineOptions { slots, max_slots, user, ssh_port } = options;
    names.into_iter().try_for_each(|name| {
        let host = Host { name, user: user.clone(), ssh_port, max_slots };
        add_host(HostSpec { host, slots: slots.or(max_slots).unwrap_or(1), is_excluded })
    })
}

/// Splits `HOSTS[:SUFFIX]`, where an IPv6 address takes as much of the text as it can.
fn split_suffix(text: &str) -> (&str, Option<&str>) {
    let ends = [text.len()].into_iter().chain(text.rmatch_indices(':').map(|(index, _)| index));
    // An address is followed by at most a slot count, an adapter and its port.
    let address_end = ends.take(4).find(|end| parse_ipv6_address(&text[..*end]).is_some());
    let (hosts, suffix) = text.split_at(address_end.or(text.find(':')).unwrap_or(text.len()));
    (hosts, suffix.strip_prefix(':'))
}

/// `text` without its brackets, if it is an IPv6 address with or without a zone.
fn parse_ipv6_address(text: &str) -> Option<&str> {
    let text = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    let (address, zone) = text.split_once('%').unwrap_or((text, "0"));
    (address.parse::<Ipv6Addr>().is_ok() && is_safe_name(zone)).then_some(text)
}

fn expand_host_names(pattern: &str) -> anyhow::Result<Vec<String>> {
    let names =
        node_list::expand(pattern).with_context(|| format!("{pattern:?} is not a node list"))?;
    if let Some(name) = names.iter().find(|name| !is_safe_name(name)) {
        bail!("{name:?} is not a host's name or address");
    }
    Ok(names)
}

/// Whether ssh and a shell parse `token` only as a name, never as an option or a command.
fn is_safe_name(token: &str) -> bool {
    let is_safe = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    !token.is_empty() && !token.starts_with('-') && token.chars().all(is_safe)
}

/// Whether `text` is `ADAPTER[:PORT]`, such as `ib0` or `mlx5_0:1`.
fn is_adapter(text: &str) -> bool {
    let (name, port) = text.split_once(':').unwrap_or((text, "1"));
    is_safe_name(name)
        && name.starts_with(|character: char| character.is_ascii_alphabetic())
        && name.contains(|character: char| character.is_ascii_digit())
        && port.parse::<u8>().is_ok()
}

impl LineOptions {
    /// Reads `SLOTS`, `ADAPTER` or `SLOTS:ADAPTER`. The service chooses adapters, so that part of
    /// `mpirun_rsh`'s syntax has no effect.
    fn set_suffix(&mut self, suffix: &str) -> anyhow::Result<()> {
        if is_adapter(suffix) {
            return Ok(());
        }
        let (slots, adapter) = suffix.split_once(':').unzip();
        if let Some(adapter) = adapter {
            ensure!(is_adapter(adapter), "{adapter:?} is not an adapter's name, such as mlx5_0");
        }
        self.set_option(&format!("slots={}", slots.unwrap_or(suffix)))
    }

    fn set_option(&mut self, token: &str) -> anyhow::Result<()> {
        let Some((key, value)) = token.split_once('=') else {
            bail!("{token:?} is not KEY=VALUE; write HOST, HOST:N or HOST slots=N");
        };
        match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "count" | "cpu" => {
                merge_attribute(&mut self.slots, parse_number(key, value)?, "slots")
            }
            "max_slots" | "slots_max" | "max_count" | "count_max" | "max_cpu" | "cpu_max" => {
                merge_attribute(&mut self.max_slots, parse_number(key, value)?, "max_slots")
            }
            "port" => merge_attribute(&mut self.ssh_port, parse_number(key, value)?, "port"),
            "user" | "username" | "user_name" => {
                ensure!(value.split('@').all(is_safe_name), "{value:?} is not a user's name");
                merge_attribute(&mut self.user, Some(value.to_owned()), "user")
            }
            // These describe a host to an MPI library, and place no rank.
            "boards" | "sockets" | "sockets_per_board" | "cores" | "cores_per_socket"
            | "binding" | "ifhn" => Ok(()),
            _ => bail!("{key:?} is not a keyword; use slots, max_slots, user or port"),
        }
    }
}

fn parse_number<T: FromStr>(key: &str, value: &str) -> anyhow::Result<Option<T>> {
    let number = value.parse().ok();
    ensure!(number.is_some(), "{key} is {value:?}, which is not an integer or is too large");
    Ok(number)
}
