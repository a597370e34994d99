//! `trunkline config`: validates and prints settings.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use trunkline_server::{ClusterKey, Config};

use crate::process::print;
use crate::settings::SettingOverrides;

#[derive(clap::Args)]
pub struct ConfigArguments {
    /// The file to check [default: /etc/trunkline/trunkline.toml, if there is one]
    file: Option<PathBuf>,
    #[command(flatten)]
    overrides: SettingOverrides,
    /// Print a file that explains every setting, instead
    #[arg(long, conflicts_with_all = ["file", "set"])]
    sample: bool,
    /// Print the bearer token for which /metrics names jobs and users, instead
    #[arg(long, conflicts_with = "sample")]
    metrics_token: bool,
}

pub fn run_command(arguments: ConfigArguments) -> anyhow::Result<ExitCode> {
    if arguments.sample {
        return print(&Config::format_sample());
    }
    let config = arguments.overrides.load_config(arguments.file.as_deref())?;
    if arguments.metrics_token {
        let key = ClusterKey::read(&config.key_file)
            .with_context(|| format!("cannot use the cluster key {}", config.key_file.display()))?;
        return print(&format!("{}\n", key.derive_metrics_token()));
    }
    check_key(&config.key_file)?;
    print(&config.resolve_auto_values().to_toml())
}

/// A node may have no key, and ordinary users cannot read it.
fn check_key(path: &Path) -> anyhow::Result<()> {
    match ClusterKey::read(path) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EACCES)) => Ok(()),
        result => result
            .map(drop)
            .with_context(|| format!("cannot use the cluster key {}", path.display())),
    }
}
