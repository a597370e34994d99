//! The options that name other nodes and say how to log in to them.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use super::hostfile::HostFile;

#[derive(clap::Args)]
pub struct HostOptions {
    /// Use the hosts in this file, one per line: HOST, HOST:SLOTS or HOST slots=N
    #[arg(long, short = 'f', alias = "machinefile", value_name = "FILE", group = "placement")]
    hostfile: Option<PathBuf>,
    /// Use these hosts, such as 'node[01-16]:8,login'
    #[arg(long, short = 'H', alias = "host", value_name = "LIST", group = "placement")]
    hosts: Option<String>,
    /// Reach every host with this command, which is called as ssh is [default: ssh, or in a Slurm
    /// allocation srun]
    #[arg(long, value_name = "COMMAND")]
    pub rsh: Option<String>,
    /// Where trunkline is on the other hosts [default: where it is on this one]
    #[arg(long, value_name = "PATH")]
    pub remote_path: Option<PathBuf>,
    /// How many hosts to log in to at a time
    #[arg(long, value_name = "HOSTS", default_value = "32")]
    pub fan_out: NonZeroUsize,
    /// How long to wait for each host to answer
    #[arg(long, value_name = "TIME", default_value = "60s")]
    #[arg(value_parser = humantime::parse_duration)]
    pub start_timeout: Duration,
}

impl HostOptions {
    /// The hosts that were named, if any were.
    pub fn read(&self) -> anyhow::Result<Option<HostFile>> {
        match (&self.hostfile, &self.hosts) {
            (Some(path), _) => HostFile::read(path).map(Some),
            (_, Some(list)) => HostFile::parse(list, "--hosts").map(Some),
            (None, None) => Ok(None),
        }
    }
}
