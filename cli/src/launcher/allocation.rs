//! The Slurm allocation in which the launcher runs: its nodes, their slots, and `srun` as their login.

use std::collections::HashSet;
use std::sync::LazyLock;

use anyhow::{Context, ensure};
use tokio::process::Command;
use trunkline::launcher::node_list;
use trunkline_proto::limits::MAX_NODES;

use super::hostfile::HostFile;

const NODE_LIST_VARIABLE: &str = "SLURM_JOB_NODELIST";
/// One task that may use all of the job's resources on its node, beside the job's other steps.
/// Without `--unbuffered`, slurmstepd would hold the agent's frames until it sees a newline.
const SRUN_OPTIONS: &str = "--nodes=1 --ntasks=1 --ntasks-per-node=1 --overlap --whole \
    --cpu-bind=none --mpi=none --export=ALL --unbuffered --quiet --job-name=trunkline";
/// Defaults for `srun` that would alter the agent's streams, its placement or its share of the
/// node. They are withheld from `srun`, and the ranks get them from the launcher.
pub const WITHHELD_VARIABLES: [&str; 10] = [
    "SLURM_LABELIO",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
    "SLURM_EXACT",
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
];

fn get_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn get_node_list() -> Option<String> {
    get_variable("SLURM_JOB_ID").and(get_variable(NODE_LIST_VARIABLE))
}

/// The allocation's nodes, each with a slot for each of its tasks. `None` outside an allocation.
pub fn read_hosts() -> anyhow::Result<Option<HostFile>> {
    let Some(node_list) = get_node_list() else { return Ok(None) };
    // In an interactive step on fewer nodes than its job has, the task counts are the step's.
    let build_from = |name: &str| {
        let counts = get_variable(name).with_context(|| format!("{name} is not set"))?;
        build_host_file(&node_list, &counts)
            .with_context(|| format!("{NODE_LIST_VARIABLE}={node_list} and {name}={counts}"))
    };
    build_from("SLURM_TASKS_PER_NODE").or_else(|_| build_from("SLURM_JOB_CPUS_PER_NODE")).map(Some)
}

/// `counts` is in Slurm's notation, in which `4(x2),1` means 4, 4 and 1.
fn build_host_file(node_list: &str, counts: &str) -> anyhow::Result<HostFile> {
    let names = node_list::expand(node_list)?;
    let mut slot_counts = Vec::new();
    for item in counts.split(',') {
        let (count, repeat_count) =
            item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        let repeat_count = repeat_count.parse::<u32>()?.min(MAX_NODES + 1);
        slot_counts.extend(std::iter::repeat_n(count.parse::<u32>()?, repeat_count as usize));
    }
    ensure!(
        slot_counts.len() == names.len(),
        "there are {} counts for {} nodes",
        slot_counts.len(),
        names.len()
    );
    let lines = names.iter().zip(slot_counts).map(|(name, count)| format!("{name}:{count}\n"));
    HostFile::parse(&lines.collect::<String>(), NODE_LIST_VARIABLE)
}

pub fn contains_node(name: &str) -> bool {
    static NODES: LazyLock<HashSet<String>> = LazyLock::new(|| {
        let names = get_node_list().and_then(|list| node_list::expand(&list).ok());
        names.into_iter().flatten().collect()
    });
    NODES.contains(name)
}

/// Whether slurmd started this process's batch script or shell on the node `name`.
pub fn is_current_node(name: &str) -> bool {
    get_variable("SLURMD_NODENAME").is_some_and(|current_name| current_name == name)
}

/// `srun` with the options that start one program on the node `name`.
pub fn build_srun_command(name: &str) -> Command {
    let mut command = Command::new("srun");
    command.args(SRUN_OPTIONS.split_whitespace()).arg(format!("--nodelist={name}"));
    for variable in WITHHELD_VARIABLES {
        command.env_remove(variable);
    }
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn task_counts_become_slots() {
        let file = build_host_file("n[1-3],m", "4(x2),1,2").unwrap();
        assert_eq!(file, HostFile::parse("n1:4 n2:4 n3:1 m:2", "hosts").unwrap());
        for counts in ["4", "4(x3)", "4(x4294967295)", "4,x"] {
            assert!(build_host_file("n[1-2]", counts).is_err(), "{counts}");
        }
    }
}
