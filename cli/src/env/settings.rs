//! The variables that `trunkline env` and `trunkline exec` set, and how each combines with the user's own value.
//!
//! One environment serves every library and version, as each ignores the others' variables.
//! `docs/mpi.md` gives the reason for each value.

use anyhow::ensure;

use super::undo::UndoLog;
use super::wrapper;

/// With another value, messages between nodes would bypass the provider, be wrong or hang.
pub const REQUIRED_SETTINGS: [(&str, &str); 11] = [
    ("FI_PROVIDER", "trunkline"),
    ("OMPI_MCA_pml", "ob1"),
    // Version 5 accepts `vader` for `sm`. In version 4, `sm` names a component that was removed.
    ("OMPI_MCA_btl", "self,vader,ofi"),
    ("OMPI_MCA_btl_ofi_mode", "2"),
    // Together they turn off the registration cache. `mpi_leave_pinned=0` would too, but it also
    // selects the pipelined put protocol, which hangs over the `ofi` BTL of version 5.
    ("OMPI_MCA_memory", "^patcher"),
    ("OMPI_MCA_mpi_leave_pinned", "auto"),
    ("OMPI_MCA_opal_common_ofi_provider_include", "trunkline"),
    // The `ofi` BTL passes every operand as unsigned, so `MPI_MAX` would misorder negative numbers.
    ("OMPI_MCA_osc_rdma_acc_use_amo", "0"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    // Recent versions of Intel MPI otherwise do not load libfabric in a launch on one node.
    ("I_MPI_FABRICS", "shm:ofi"),
    // Intel MPI prefers it to `FI_PROVIDER`.
    ("I_MPI_OFI_PROVIDER", "trunkline"),
];

/// The user's own value takes precedence over these.
const DEFAULTS: [(&str, &str); 2] = [
    // An exclusion, because version 5 fails on a list that names version 4's `pt2pt`.
    ("OMPI_MCA_osc", "^ucx"),
    ("OMPI_MCA_pml_ob1_send_pipeline_depth", "64"),
];

/// The variables that ranks on other nodes need, and that Open MPI does not forward by default.
/// `TRUNKLINE_RANK` and `TRUNKLINE_SIZE` are absent: they describe the launcher's own process.
const FORWARDED_VARIABLES: [&str; 8] = [
    PROVIDER_PATH,
    "FI_PROVIDER",
    "TRUNKLINE_JOB",
    "TRUNKLINE_PRECONNECT",
    "TRUNKLINE_ROOT",
    "TRUNKLINE_SOCKET",
    "TRUNKLINE_STATS",
    "TRUNKLINE_WAIT",
];

const PROVIDER_PATH: &str = "FI_PROVIDER_PATH";
/// The patterns of the variables that Open MPI 5 passes to all ranks.
const PMIX_PATTERNS: &str = "PMIX_MCA_pmdl_ompi_include_envars";
const DEFAULT_PMIX_PATTERNS: &str = "OMPI_*,OPAL_*";
/// The commands that start the daemon of Open MPI 4, and of Open MPI 5, on another node.
const ORTE_AGENT: &str = "OMPI_MCA_orte_launch_agent";
const PRTE_AGENT: &str = "PRTE_MCA_prte_launch_agent";

/// Variables' names and new values.
pub type Values = Vec<(&'static str, String)>;

/// The variables that a rank reads. `undo_log` gives the user's own values.
pub fn choose_rank_values(provider_directory: &str, undo_log: &UndoLog) -> anyhow::Result<Values> {
    ensure!(
        !provider_directory.contains(':'),
        "libfabric cannot search {provider_directory:?}; install under a path without a colon"
    );
    let user_path = undo_log.read_user_value(PROVIDER_PATH)?.unwrap_or_default();
    let mut values = vec![(PROVIDER_PATH, merge_lists(provider_directory, &user_path, ":"))];
    values.extend(REQUIRED_SETTINGS.map(|(name, value)| (name, value.to_owned())));
    for (name, default) in DEFAULTS {
        values.push((name, undo_log.read_user_value(name)?.unwrap_or(default.to_owned())));
    }
    Ok(values)
}

/// Adds the variables that the launcher reads. `program` is the path of this command.
///
/// Version 4's own ways to forward a variable (`-x`, `mca_base_env_list` and `--tune` files)
/// exclude or override each other. They are left to the user, and its daemons get the values.
pub fn add_forwarding(
    values: &mut Values,
    program: &str,
    undo_log: &UndoLog,
) -> anyhow::Result<()> {
    let user_patterns = undo_log.read_user_value(PMIX_PATTERNS)?.unwrap_or_default();
    let patterns = format!("{DEFAULT_PMIX_PATTERNS},{}", FORWARDED_VARIABLES.join(","));
    values.push((PMIX_PATTERNS, merge_lists(&patterns, &user_patterns, ",")));

    let mut forwarded_values = Values::new();
    for name in FORWARDED_VARIABLES {
        match values.iter().find(|(chosen_name, _)| *chosen_name == name) {
            Some(variable) => forwarded_values.push(variable.clone()),
            None => {
                forwarded_values.extend(undo_log.read_user_value(name)?.map(|value| (name, value)))
            }
        }
    }
    let user_agent = undo_log.read_user_value(ORTE_AGENT)?;
    let daemon = user_agent.as_deref().unwrap_or("orted");
    values.push((ORTE_AGENT, wrapper::wrap_command(program, &forwarded_values, daemon)?));
    // Version 5 would otherwise adopt version 4's agent.
    let prte_agent = undo_log.read_user_value(PRTE_AGENT)?.or(user_agent);
    values.push((PRTE_AGENT, prte_agent.unwrap_or("prted".to_owned())));
    Ok(())
}

/// Joins the items of both lists, without empty or repeated ones.
fn merge_lists(first: &str, second: &str, separator: &str) -> String {
    let mut elements = Vec::new();
    for element in first.split(separator).chain(second.split(separator)) {
        if !element.is_empty() && !elements.contains(&element) {
            elements.push(element);
        }
    }
    elements.join(separator)
}
