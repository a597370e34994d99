//! The `trunkline` command.
//!
//! Imports go one way: `commands` uses `cluster`, `launcher` and `bench`; `launcher` and `agent` use
//! `protocol`; and all of them use the single-file modules.

mod agent;
mod bench;
mod cluster;
mod commands;
mod env;
mod exec;
mod format;
mod launcher;
mod process;
mod protocol;
mod service_client;
mod settings;
mod signals;
mod statistics;
mod status_summary;

use std::process::ExitCode;
use std::sync::LazyLock;

use clap::{Args, CommandFactory, Parser};
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::features::Features;

use crate::commands::{check, config, drain, evict, key, keygen, plan, run, serve, status, top};
use crate::process::print;

static VERSION: LazyLock<String> = LazyLock::new(|| {
    let (release, features) = (env!("CARGO_PKG_VERSION"), Features::SUPPORTED);
    format!("{release} (format version {FORMAT_VERSION}, features {features})")
});

/// One communication service per node, shared by all of its jobs.
#[derive(Parser)]
#[command(name = "trunkline", version = VERSION.as_str())]
enum Command {
    /// Run this node's service
    Serve(serve::ServeArguments),
    /// Start a job's ranks, on this node or on others, and wait for them
    Run(Box<run::RunArguments>),
    /// Run the agent that `run` and `check` start on each node
    #[command(hide = true)]
    Agent,
    /// Run one node's part of `check --rdma`
    #[command(name = agent::rail_check::SUBCOMMAND, hide = true)]
    CheckRails(agent::rail_check::RailCheckArguments),
    /// Run one rank of the conformance suite, for `check --rdma`
    #[command(hide = true)]
    Conformance {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Show the jobs and links of a node or a cluster, or what one job waits for
    Status(status::StatusArguments),
    /// Watch the jobs, links, rates and memory of a node or a cluster
    Top(top::TopArguments),
    /// Check nodes and the links between them, and suggest a fix for each problem
    Check(check::CheckArguments),
    /// Refuse new jobs, and wait for the running ones to end
    Drain(drain::DrainArguments),
    /// End one job's use of the service, on all of its nodes
    Evict(evict::EvictArguments),
    /// Validate a configuration file, and print every effective setting
    Config(config::ConfigArguments),
    /// Estimate each node's memory use for a job of a given size
    Plan(plan::PlanArguments),
    /// Write a new cluster key
    Keygen(keygen::KeygenArguments),
    /// Show the cluster key's fingerprint, or replace the key while jobs run
    Key(key::KeyArguments),
    Bench(commands::bench::BenchArguments),
    /// Run a rank of an unmodified MPI program on Trunkline: `mpirun trunkline exec -- PROGRAM`
    Exec(exec::Arguments),
    /// Print the variables that make MPI use Trunkline, for `eval "$(trunkline env)"`
    Env(env::Arguments),
    /// Run a command with variables that `trunkline env` encoded
    #[command(name = env::wrapper::SUBCOMMAND, hide = true)]
    WithEnv(env::wrapper::Arguments),
    /// Print a shell's completions
    Completions {
        /// The shell that will read them
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory, for a package
    #[command(hide = true)]
    ManPages {
        output_directory: std::path::PathBuf,
    },
}

fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if arguments.get(1).is_some_and(|subcommand| subcommand == "run") {
        let command = run::RunArguments::augment_args(clap::Command::new("run"));
        launcher::mpirun_options::add_missing_dashes(&command, &mut arguments[2..]);
    }
    dispatch_command(Command::parse_from(arguments)).unwrap_or_else(|error| {
        eprintln!("trunkline: {error:#}");
        ExitCode::FAILURE
    })
}

fn dispatch_command(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Serve(arguments) => serve::run_command(arguments),
        Command::Run(arguments) => run::run_command(*arguments),
        Command::Agent => agent::run_command(),
        Command::CheckRails(arguments) => agent::rail_check::run_command(arguments),
        Command::Conformance { arguments } => {
            trunkline_conformance::run_suite(arguments.into_iter()).map(|()| ExitCode::SUCCESS)
        }
        Command::Status(arguments) => status::run_command(arguments),
        Command::Top(arguments) => top::run_command(arguments),
        Command::Check(arguments) => check::run_command(arguments),
        Command::Drain(arguments) => drain::run_command(arguments),
        Command::Evict(arguments) => evict::run_command(arguments),
        Command::Key(arguments) => key::run_command(arguments),
        Command::Config(arguments) => config::run_command(arguments),
        Command::Plan(arguments) => plan::run_command(arguments),
        Command::Keygen(arguments) => keygen::run_command(arguments),
        Command::Bench(arguments) => commands::bench::run_command(arguments),
        Command::Exec(arguments) => exec::run(arguments),
        Command::Env(arguments) => env::run(arguments),
        Command::WithEnv(arguments) => env::wrapper::run(arguments),
        Command::ManPages { output_directory } => {
            clap_mangen::generate_to(Command::command(), output_directory)?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "trunkline", &mut script);
            print(&String::from_utf8(script)?)
        }
    }
}
