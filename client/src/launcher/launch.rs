//! Describes this process's launch to the service, for status and for draining.

use trunkline_proto::grpc::Launch;
use trunkline_proto::limits::MAX_NODE_LIST_BYTES;

use super::nesting::choose_launcher;
use super::variables::{Launcher, Variables};
use super::{build_process_lookup, get_job_label};

/// The launch of an endpoint that attaches to `job_name`. It has a rank only in the open job that
/// is named after the launch, as other open jobs can have processes of several launches.
pub(crate) fn describe_launch(job_name: &str, is_ranked: bool) -> Launch {
    let lookup = build_process_lookup();
    let variables = Variables(&lookup);
    let parse_number = |name: &str| variables.get(name)?.trim().parse::<u32>().ok();
    let launcher = choose_launcher(variables).ok().filter(|launcher| {
        *launcher != Launcher::Absent && !is_ranked && job_name == get_job_label()
    });
    let (rank, size) =
        launcher.and_then(|launcher| launcher.get_rank_and_size(variables).ok()).unzip();
    let node_count = match launcher {
        Some(Launcher::Slurm) => parse_number("SLURM_STEP_NUM_NODES"),
        Some(Launcher::OpenMpi) => {
            parse_number("OMPI_MCA_num_nodes").or_else(|| parse_number("OMPI_MCA_orte_num_nodes"))
        }
        _ => None,
    };
    let slurm_nodes =
        variables.get("SLURM_JOB_NODELIST").filter(|list| list.len() <= MAX_NODE_LIST_BYTES);
    Launch {
        rank,
        size: size.unwrap_or(0),
        node_count: node_count.unwrap_or(0),
        slurm_job: parse_number("SLURM_JOB_ID").unwrap_or(0),
        slurm_nodes: slurm_nodes.unwrap_or_default(),
    }
}
