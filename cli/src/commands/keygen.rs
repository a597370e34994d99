//! `trunkline keygen`: generates a cluster key.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;
use trunkline_server::ClusterKey;

#[derive(clap::Args)]
pub struct KeygenArguments {
    /// The file to create, usually /etc/trunkline/cluster.key. Copy it to every node
    file: PathBuf,
}

pub fn run_command(KeygenArguments { file }: KeygenArguments) -> anyhow::Result<ExitCode> {
    let name = file.display();
    ClusterKey::generate().write(&file).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => anyhow!("{name} exists, and a key is never overwritten"),
        _ => anyhow!("cannot write {name}: {error}"),
    })?;
    Ok(ExitCode::SUCCESS)
}
