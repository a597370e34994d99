//! `trunkline run`: starts a job's ranks and waits for them.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use rustix::process::{Resource, getrlimit};
use trunkline_proto::limits::{MAX_NAME_BYTES, MAX_NODES, MAX_RANKS, MAX_SLOTS};

use crate::launcher::allocation;
use crate::launcher::host_options::HostOptions;
use crate::launcher::layout::Layout;
use crate::launcher::supervisor::{self, LaunchOptions};
use crate::process::{build_runtime, print, raise_descriptor_limit};
use crate::protocol::messages::Program;

/// Programs that place ranks themselves, by their names up to any dot.
const LAUNCHER_PROGRAMS: [&str; 5] = ["mpiexec", "mpirun", "prterun", "srun", "torchrun"];

#[derive(clap::Args)]
pub struct RunArguments {
    /// How many ranks to start [default: one per slot or node, or per task of a Slurm allocation]
    #[arg(short = 'n', long, alias = "np", value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS.into()))]
    ranks: Option<u32>,
    /// Give every host this many slots
    #[arg(long, aliases = ["ppn", "npernode"], value_name = "RANKS")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_SLOTS.into()))]
    ranks_per_node: Option<u32>,
    #[command(flatten)]
    hosts: HostOptions,
    /// Spread the ranks over K private services on loopback, which behave as K nodes
    #[arg(long, value_name = "K", group = "placement")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_NODES.into()))]
    nodes: Option<u32>,
    /// The transport between nodes; any but auto starts private services
    #[arg(long, default_value = "auto", value_parser = ["auto", "rdma", "tcp"])]
    transport: String,
    /// Start private services with this setting; `trunkline config` lists them
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// The job's name in status and metrics [default: the program's, made unique]
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// Connect the trunks between all of the job's nodes before it starts
    #[arg(long)]
    preconnect: bool,
    /// Pin each rank to one core, in turn
    #[arg(long)]
    bind: bool,
    /// Start each line of output with its rank
    #[arg(long)]
    label: bool,
    /// Print RANK HOST for each rank, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// The program that each rank runs, and its arguments
    #[arg(required_unless_present = "dry_run", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run_command(arguments: RunArguments) -> anyhow::Result<ExitCode> {
    let layout = arguments.build_layout()?;
    if arguments.dry_run {
        return print(&layout.to_string());
    }
    let program = arguments.build_program(&layout)?;
    raise_descriptor_limit();
    let options = LaunchOptions {
        hosts: &arguments.hosts,
        private_settings: arguments.collect_private_settings(),
        force_private_services: arguments.nodes.is_some(),
        bind_ranks: arguments.bind,
        label_output: arguments.label,
    };
    build_runtime()?.block_on(supervisor::run_job(&options, &layout, program))
}

impl RunArguments {
    fn build_layout(&self) -> anyhow::Result<Layout> {
        let hosts = match self.hosts.read()? {
            None if self.may_use_allocation() => allocation::read_hosts()?,
            hosts => hosts,
        };
        let Some(mut hosts) = hosts else {
            let node_count = self.nodes.unwrap_or(1);
            let slot_count = self.ranks_per_node.map(|count| count * node_count);
            return Layout::from_node_count(node_count, self.ranks.or(slot_count));
        };
        if let Some(count) = self.ranks_per_node {
            hosts.set_slot_count(count)?;
        }
        Layout::from_host_file(hosts, self.ranks)
    }

    /// A rank of another launcher stays on its node, and so does a command that is a launcher.
    fn may_use_allocation(&self) -> bool {
        let program = self.command.first().and_then(|program| Path::new(program).file_stem());
        let is_launcher = LAUNCHER_PROGRAMS.iter().any(|name| program == Some(name.as_ref()));
        self.nodes.is_none() && !is_launcher && !trunkline::launcher::has_launcher()
    }

    fn build_program(&self, layout: &Layout) -> anyhow::Result<Program> {
        Ok(Program {
            job: self.resolve_job_name()?,
            size: layout.size(),
            command: self.command.clone(),
            environment: std::env::vars_os().collect(),
            preconnect: self.preconnect,
            working_directory: std::env::current_dir()
                .context("cannot read the working directory")?
                .into(),
            descriptor_limit: getrlimit(Resource::Nofile).current,
        })
    }

    fn resolve_job_name(&self) -> anyhow::Result<String> {
        // A TRUNKLINE_JOB that an outer `trunkline run` set names the outer job, so it is not
        // inherited.
        let is_nested = std::env::var_os("TRUNKLINE_RANK").is_some();
        let inherited_job_name = std::env::var("TRUNKLINE_JOB").ok().filter(|_| !is_nested);
        let Some(name) = self.job.clone().or(inherited_job_name).filter(|name| !name.is_empty())
        else {
            let program = Path::new(&self.command[0]).file_name().unwrap_or_default();
            return Ok(format!("{:.32}-{:08x}", program.to_string_lossy(), rand::random::<u32>()));
        };
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "job name {name:?} has {} bytes, but the limit is {MAX_NAME_BYTES}",
            name.len()
        );
        Ok(name)
    }

    /// The settings that only a private service can apply.
    fn collect_private_settings(&self) -> Vec<String> {
        let transport = (self.transport != "auto").then(|| format!("transport={}", self.transport));
        self.settings.iter().cloned().chain(transport).collect()
    }
}
