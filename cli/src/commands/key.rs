//! `trunkline key`: shows fingerprints, and makes each step of a key rotation on this node.
//!
//! The service may not write its key file, so a step edits the file and has the service read it again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use trunkline_proto::grpc::node_call::Request;
use trunkline_proto::grpc::{ReloadKeyRequest, StatusRequest};
use trunkline_server::ClusterKey;

use crate::cluster::hosts::{HostList, NodeStatus, fetch_summaries};
use crate::format::{abbreviate_list, format_table};
use crate::process::print;
use crate::service_client;
use crate::settings::SettingOverrides;

const RELOAD_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct KeyArguments {
    #[command(subcommand)]
    action: KeyAction,
    /// The key file [default: the setting key_file; for `show`, the running service's keys]
    #[arg(long, value_name = "FILE", global = true)]
    file: Option<PathBuf>,
    #[command(flatten)]
    socket: service_client::SocketOption,
}

#[derive(clap::Subcommand)]
enum KeyAction {
    /// Print the fingerprints of the active key, and of any other that is accepted
    Show(HostList),
    /// Step 1 of a rotation: also accept the key in a file from `trunkline keygen`
    Add { new_key_file: PathBuf },
    /// Step 2, once all nodes have made step 1: present the key with this fingerprint
    Activate { fingerprint: String },
    /// Step 3, once all nodes have made step 2: stop accepting the key with this fingerprint
    Remove { fingerprint: String },
}

fn read_key(path: &Path) -> anyhow::Result<ClusterKey> {
    ClusterKey::read(path).with_context(|| format!("cannot use the cluster key {}", path.display()))
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_command(
    KeyArguments { action, file, socket }: KeyArguments,
) -> anyhow::Result<ExitCode> {
    let socket = socket.resolve_path();
    match action {
        KeyAction::Show(hosts) => show_keys(&socket, &hosts, file).await,
        KeyAction::Add { new_key_file } => {
            let new_key = read_key(&new_key_file)?;
            change_key(&socket, file, |key| key.add_secret(&new_key)).await
        }
        KeyAction::Activate { fingerprint } => {
            change_key(&socket, file, |key| key.activate_secret(&fingerprint)).await
        }
        KeyAction::Remove { fingerprint } => {
            change_key(&socket, file, |key| key.remove_secret(&fingerprint)).await
        }
    }
}

async fn show_keys(
    socket: &Path,
    hosts: &HostList,
    file: Option<PathBuf>,
) -> anyhow::Result<ExitCode> {
    let fingerprints = match (hosts.read_hosts()?, file) {
        (Some(names), file) => {
            ensure!(file.is_none(), "--file cannot be used with a list of hosts");
            return print(&format_node_keys(
                fetch_summaries(socket, &names, "", hosts.timeout).await?,
            ));
        }
        (None, Some(file)) => read_key(&file)?.list_fingerprints(),
        (None, None) => {
            service_client::fetch_status(socket, StatusRequest::default()).await?.key_fingerprints
        }
    };
    ensure!(!fingerprints.is_empty(), "the service has no cluster key; see `trunkline keygen`");
    print(&format_fingerprints(&fingerprints))
}

async fn change_key(
    socket: &Path,
    file: Option<PathBuf>,
    change: impl FnOnce(&mut ClusterKey) -> std::io::Result<()>,
) -> anyhow::Result<ExitCode> {
    let file = match file {
        Some(file) => file,
        None => SettingOverrides::default().load_config(None)?.key_file,
    };
    let (mut key, name) = (read_key(&file)?, file.display());
    change(&mut key)
        .and_then(|()| key.replace_file(&file))
        .with_context(|| format!("cannot change {name}"))?;
    let fingerprints = key.list_fingerprints();
    let request = Request::ReloadKey(ReloadKeyRequest {});
    match service_client::call_node(socket, "", request, RELOAD_TIMEOUT).await {
        Err(error) if service_client::is_not_running(&error) => {
            eprintln!("No service is running. The next one will read {name}.");
        }
        result => {
            let result = result
                .with_context(|| format!("{name} has changed, but the service has not read it"))?;
            ensure!(
                result.key_fingerprints == fingerprints,
                "{name} has changed, but the service reads another file; name that with --file"
            );
        }
    }
    print(&format_fingerprints(&fingerprints))
}

fn format_fingerprints(fingerprints: &[String]) -> String {
    let lines = fingerprints.iter().zip(["active", "accepted"]);
    lines.map(|(fingerprint, role)| format!("{fingerprint} {role}\n")).collect()
}

/// One row for each set of keys, and for each error.
fn format_node_keys(nodes: Vec<NodeStatus>) -> String {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for NodeStatus { host, status } in nodes {
        hosts.entry(status.map(|status| status.key_fingerprints)).or_default().push(host);
    }
    let rows = hosts.into_iter().map(|(keys, hosts)| {
        let get_key = |index| keys.iter().flatten().nth(index).cloned().unwrap_or_default();
        let error = keys.as_ref().err().cloned().unwrap_or_default();
        [get_key(0), get_key(1), hosts.len().to_string(), abbreviate_list(&hosts), error]
    });
    format_table(["ACTIVE", "ALSO ACCEPTED", "NODES", "HOSTS", "ERROR"], rows)
}
