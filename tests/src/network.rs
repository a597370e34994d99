//! Simulated hosts: network namespaces with only the links that a test adds. They need no
//! privileges.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::Command;

use rustix::process::{getgid, getuid};
use tempfile::TempDir;

use crate::node::build_prefixed_command;
use crate::{Process, run_command};

pub struct Network {
    pub hosts: Vec<Host>,
}

/// Has its own network, host name, `/etc/hosts` and `/run`, and at first only loopback.
pub struct Host {
    pub name: String,
    /// The arguments that run a command in the namespaces, as their root user.
    command_prefix: Vec<String>,
    namespace_holder: Process,
    directory: TempDir,
}

impl Network {
    pub fn new(names: &[&str]) -> Self {
        let mut hosts: Vec<Host> = Vec::new();
        for name in names {
            hosts.push(Host::start(name, hosts.first()));
        }
        Self { hosts }
    }

    /// Two hosts, `alpha` at 10.7.0.1 and `beta` at 10.7.0.2, that resolve each other's names.
    pub fn pair() -> Self {
        let network = Self::new(&["alpha", "beta"]);
        network.add_link("eth0", [(0, "10.7.0.1/24"), (1, "10.7.0.2/24")]);
        network
            .hosts
            .iter()
            .for_each(|host| host.set_host_entries("10.7.0.1 alpha\n10.7.0.2 beta"));
        network
    }

    /// Hosts that are all on one subnet, each at [`Network::get_bridged_address`]. The bridge is
    /// the first host's `eth0`.
    pub fn create_bridged_network(names: &[&str]) -> Self {
        let network = Self::new(names);
        let mut script = String::from("link add eth0 type bridge\n");
        for (index, host) in network.hosts.iter().enumerate().skip(1) {
            let holder_pid = host.namespace_holder.id();
            script += &format!(
                "link add port{index} master eth0 up type veth peer eth0 netns {holder_pid}\n"
            );
        }
        for (index, host) in network.hosts.iter().enumerate() {
            let address = Self::get_bridged_address(index);
            script += &format!("address add {address}/24 dev eth0\nlink set eth0 up");
            host.run_shell(&format!("echo '{}' | ip -batch -", std::mem::take(&mut script)));
        }
        network
    }

    pub fn get_bridged_address(host_index: usize) -> Ipv4Addr {
        Ipv4Addr::new(10, 7, 0, host_index as u8 + 1)
    }

    /// Connects two hosts by a veth pair called `name`. `ends` holds each host's index and address.
    pub fn add_link(&self, name: &str, ends: [(usize, &str); 2]) {
        let peer_pid = self.hosts[ends[1].0].namespace_holder.id();
        self.hosts[ends[0].0]
            .run_shell(&format!("ip link add {name} type veth peer {name} netns {peer_pid}"));
        for (host, address) in ends {
            let dad_option = if address.contains(':') { "nodad" } else { "" };
            let script = format!("ip address add {address} dev {name} {dad_option}");
            self.hosts[host].run_shell(&format!("{script} && ip link set {name} up"));
        }
    }
}

impl Host {
    /// A host on its own, with only loopback.
    pub fn create_isolated_network() -> Self {
        Self::start("alone", None)
    }

    fn start(name: &str, sibling: Option<&Self>) -> Self {
        let mut command = match sibling {
            Some(sibling) => sibling.build_command("unshare"),
            None => Command::new("unshare"),
        };
        let is_root = getuid().is_root();
        command.args((!is_root && sibling.is_none()).then_some("--map-root-user"));
        command.args(["--net", "--uts", "--mount", "sh", "-c", "echo ready && exec cat"]);
        let mut namespace_holder = Process::start(&mut command);
        namespace_holder.wait_for_output("ready", 1);
        let user_options = if is_root { "" } else { "--user --preserve-credentials" };
        let command_prefix = format!(
            "nsenter --target {} --net --uts --mount --wd=. {user_options}",
            namespace_holder.id()
        );
        let command_prefix = command_prefix.split_whitespace().map(str::to_owned).collect();
        let directory = tempfile::tempdir().expect("cannot create a temporary directory");
        let host = Self { name: name.into(), command_prefix, namespace_holder, directory };
        host.set_host_entries(&format!("127.0.0.1 {name}"));
        let script = r#"ip link set lo up && hostname "$1" && mount --bind "$2/hosts" /etc/hosts &&
            mount -t tmpfs -o mode=755 tmpfs /run"#;
        run_command(
            host.build_command("sh").args(["-c", script, "sh", name]).arg(host.directory.path()),
        )
        .expect_success();
        host
    }

    /// Replaces the lines of `/etc/hosts` that follow `localhost`.
    pub fn set_host_entries(&self, lines: &str) {
        let text = format!("127.0.0.1 localhost\n{lines}\n");
        std::fs::write(self.directory.path().join("hosts"), text)
            .expect("cannot write the hosts file");
    }

    /// For [`Cluster::add_node`](crate::Cluster::add_node) and [`Node::start_with_prefix`](crate::Node::start_with_prefix).
    pub fn get_command_prefix(&self) -> Vec<&str> {
        self.command_prefix.iter().map(String::as_str).collect()
    }

    /// A command that runs on this host as root, with `/usr/sbin` and `/sbin` in `PATH`.
    pub fn build_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = build_prefixed_command(&self.command_prefix, program);
        let path = std::env::var("PATH").unwrap_or_default();
        command.env("PATH", format!("{path}:/usr/sbin:/sbin"));
        command
    }

    /// A command that runs on this host as the test's user, for daemons that switch users if root.
    pub fn build_user_command(&self, program: impl AsRef<OsStr>) -> Command {
        if getuid().is_root() {
            return self.build_command(program);
        }
        let mut command = self.build_command("unshare");
        command.arg(format!("--map-user={}", getuid().as_raw()));
        command.arg(format!("--map-group={}", getgid().as_raw())).arg(program);
        command
    }

    /// Silently drops the arriving packets that match the nftables `expression`, until
    /// [`Host::remove_filter`] is called with the same `name`.
    #[track_caller]
    pub fn add_filter(&self, name: &str, expression: &str) {
        let chain =
            format!("chain input {{ type filter hook input priority 0; {expression} drop; }}");
        run_command(self.build_command("nft").arg(format!("table ip {name} {{ {chain}; }}")))
            .expect_success();
    }

    #[track_caller]
    pub fn remove_filter(&self, name: &str) {
        run_command(self.build_command("nft").args(["delete", "table", "ip", name]))
            .expect_success();
    }

    /// The local and the remote address of each established TCP connection over IPv4.
    #[track_caller]
    pub fn list_connections(&self) -> Vec<[SocketAddrV4; 2]> {
        let table = run_command(self.build_command("ss").args(["-Htn4", "state", "established"]))
            .expect_success();
        let parse_row = |row: &str| {
            let columns: Vec<_> = row.split_whitespace().collect();
            [2, 3].map(|column| columns[column].parse().expect("ss prints ADDRESS:PORT"))
        };
        table.lines().map(parse_row).collect()
    }

    /// Runs a script that must succeed, and returns its output.
    #[track_caller]
    pub fn run_shell(&self, script: &str) -> String {
        run_command(self.build_command("sh").args(["-c", script])).expect_success()
    }
}
