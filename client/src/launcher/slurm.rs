//! The Slurm task that this process descends from, and the variables in it that place no rank.
//!
//! `sbatch` copies its caller's environment, so a batch script that a rank submits has that rank's
//! variables. The shell of `srun --pty` is task 0 of its step, but no other task runs the commands
//! that are typed into it.

use std::collections::HashMap;
use std::fs;

use super::process::{read_arguments, read_parent, split_at_nul};
use super::variables::{Launcher, Variables};

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"];

/// What `/proc` shows of the process that slurmstepd started.
#[derive(Default)]
pub(super) struct SlurmTask {
    /// Such as `slurmstepd: [77.batch]`. Empty if `/proc` hides other users' processes.
    pub parent_title: String,
    pub arguments: Vec<String>,
    /// As it was when the task last called `execve`.
    pub environment: HashMap<String, String>,
    pub has_terminal_input: bool,
}

impl SlurmTask {
    /// `None` outside a task, and in a container that hides the task.
    pub fn read(variables: Variables) -> Option<Self> {
        let pid_text = variables.get("SLURM_TASK_PID")?;
        let pid = pid_text.parse().ok()?;
        let parent_title = read_arguments(read_parent(pid)?).unwrap_or_default().join(" ");
        let assignments = split_at_nul(&fs::read(format!("/proc/{pid}/environ")).ok()?);
        let pairs = assignments.iter().filter_map(|assignment| assignment.split_once('='));
        let input = fs::read_link(format!("/proc/{pid}/fd/0")).unwrap_or_default();
        let task = Self {
            parent_title,
            arguments: read_arguments(pid)?,
            environment: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            has_terminal_input: input.starts_with("/dev/pts"),
        };
        // A launcher may have forwarded the variable to a node where another process has that id.
        let is_task = task.environment.get("SLURM_TASK_PID") == Some(&pid_text)
            && (task.parent_title.is_empty() || task.parent_title.starts_with("slurmstepd"));
        is_task.then_some(task)
    }

    fn is_batch_script(&self) -> bool {
        self.parent_title.contains(".batch]")
            || self.arguments.iter().any(|argument| argument.ends_with("/slurm_script"))
    }

    /// Whether it is a shell that has neither a script nor `-c`, and reads a terminal.
    fn is_interactive_shell(&self) -> bool {
        let Some((program, options)) = self.arguments.split_first() else { return false };
        let name = program.rsplit(['/', '-']).next().unwrap_or_default();
        let is_plain_option = |option: &String| {
            option.starts_with("--") || option.starts_with('-') && !option.contains('c')
        };
        self.has_terminal_input && SHELLS.contains(&name) && options.iter().all(is_plain_option)
    }
}

/// The launchers whose variables are present, but describe another process than this one.
pub(super) fn list_stale_launchers(
    variables: Variables,
    task: &SlurmTask,
    read_pmi_name: impl Fn(&str) -> Option<String>,
) -> Vec<Launcher> {
    let get_task_variable = |name: &str| task.environment.get(name).cloned();
    let is_inherited = |launcher: Launcher| {
        launcher.get_fingerprint(Variables(&get_task_variable))
            == launcher.get_fingerprint(variables)
    };
    let is_stale = |launcher: &Launcher| match (launcher, launcher.get_pmi_channel(variables)) {
        (Launcher::Slurm, _) => {
            task.is_batch_script()
                || task.is_interactive_shell()
                || has_batch_task_list(variables).unwrap_or(false)
        }
        // Every launch of one size has the same PMI variables, but only a live one has a proxy.
        (_, Some(channel)) => is_inherited(*launcher) && read_pmi_name(&channel).is_none(),
        _ => launcher.has_unique_fingerprint() && is_inherited(*launcher),
    };
    Launcher::list_all()
        .filter(|launcher| launcher.is_present(variables))
        .filter(is_stale)
        .collect()
}

/// Whether the node's tasks are those of a batch script, and not those of the step in the variables.
fn has_batch_task_list(variables: Variables) -> Option<bool> {
    let task_counts = variables.get("SLURM_STEP_TASKS_PER_NODE")?;
    Some(
        variables.get("ENVIRONMENT")? == "BATCH"
            && variables.get("SLURM_NODEID")? == "0"
            && variables.get("SLURM_GTIDS")? == "0"
            && task_counts.split([',', '(']).next()? != "1",
    )
}
