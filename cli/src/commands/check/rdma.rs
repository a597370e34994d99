//! `trunkline check --rdma`: starts [`rail_check`] on each node.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::ensure;

use crate::agent::rail_check::{self, RailOptions};
use crate::launcher::allocation;
use crate::launcher::host_options::HostOptions;
use crate::launcher::layout::Layout;
use crate::launcher::supervisor::{self, LaunchOptions};
use crate::protocol::messages::Program;

pub async fn check_rails(
    hosts: &HostOptions,
    options: &RailOptions,
    is_strict: bool,
) -> anyhow::Result<ExitCode> {
    let layout = match hosts.read()?.map_or_else(allocation::read_hosts, |it| Ok(Some(it)))? {
        Some(mut host_file) if host_file.hosts.len() > 1 => {
            host_file.set_slot_count(1)?;
            Layout::from_host_file(host_file, None)?
        }
        host_file => {
            ensure!(
                host_file.is_none() || hosts.read()?.is_none(),
                "--rdma needs two hosts or more; without --hosts it tests this node against itself"
            );
            Layout::from_node_count(2, None)?
        }
    };
    let program_path = hosts.remote_path.clone().map_or_else(std::env::current_exe, Ok)?;
    let mut command = vec![OsString::from(program_path), rail_check::SUBCOMMAND.into()];
    command
        .extend(options.list_arguments().into_iter().chain(is_strict.then(|| "--strict".into())));
    let program = Program {
        job: format!("check-rdma-{:08x}", rand::random::<u32>()),
        size: layout.size(),
        command,
        environment: std::env::vars_os().collect(),
        working_directory: std::env::current_dir()?.into(),
        descriptor_limit: None,
        preconnect: false,
    };
    let options = LaunchOptions {
        hosts,
        // The nodes must reach each other even if no rail works.
        private_settings: vec!["transport=tcp".into()],
        force_private_services: true,
        bind_ranks: false,
        label_output: false,
    };
    supervisor::run_job(&options, &layout, program).await
}
