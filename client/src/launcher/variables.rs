//! The environment variables of each supported launcher.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use trunkline_proto::ids::TORCH_JOB_PREFIX;
use trunkline_proto::limits::MAX_RANKS;

use super::{LaunchError, build_invalid_error, node_list};

pub(super) const TORCHRUN_VARIABLE: &str = "TORCHELASTIC_RUN_ID";
pub(super) const OPEN_MPI_VARIABLE: &str = "OMPI_COMM_WORLD_RANK";
/// Not `PMI_RANK`, which `srun --mpi=pmi2` sets too.
pub(super) const MPICH_VARIABLE: &str = "MPI_LOCALNRANKS";
pub(super) const TRUNKLINE_VARIABLE: &str = "TRUNKLINE_RANK";

/// Slurm numbers its batch, extern and interactive steps from here up. They hold no ranks.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// An environment. An empty variable counts as unset.
#[derive(Clone, Copy)]
pub(super) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub fn get(self, name: &str) -> Option<String> {
        (self.0)(name).filter(|value| !value.is_empty())
    }

    pub fn has_variable(self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn parse_flag(self, name: &'static str) -> Result<bool, LaunchError> {
        let Some(value) = self.get(name) else { return Ok(false) };
        match value.trim().to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(true),
            "0" | "false" | "no" | "off" => Ok(false),
            _ => Err(build_invalid_error(name, value, "1 or 0")),
        }
    }

    fn get_required_variable(self, variable: &'static str) -> Result<String, LaunchError> {
        self.get(variable).ok_or(LaunchError::Missing { variable })
    }

    fn parse_number(
        self,
        name: &'static str,
        range: RangeInclusive<u32>,
    ) -> Result<u32, LaunchError> {
        let value = self.get_required_variable(name)?;
        let number = value.trim().parse().ok().filter(|number| range.contains(number));
        let expected = || format!("a number from {} to {}", range.start(), range.end());
        number.ok_or_else(|| build_invalid_error(name, value, expected()))
    }

    fn has_number(self, name: &'static str, number: u32) -> bool {
        self.parse_number(name, number..=number).is_ok()
    }
}

/// The launcher that started this process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Launcher {
    Torchrun,
    OpenMpi,
    Mpich,
    Trunkline,
    Generic(&'static GenericLauncher),
    Slurm,
    /// Operators and scripts that start PyTorch workers without torchrun.
    PyTorch,
    Absent,
}

/// A launcher that gives no more than a rank, and perhaps a size.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct GenericLauncher {
    keyword: &'static str,
    display_name: &'static str,
    rank: &'static str,
    size: Option<&'static str>,
}

const PMI: GenericLauncher =
    GenericLauncher::new("pmi", "a PMI launcher", "PMI_RANK", Some("PMI_SIZE"));
const PALS: GenericLauncher = GenericLauncher::new("pals", "Cray PALS", "PALS_RANKID", None);
const PMIX: GenericLauncher = GenericLauncher::new("pmix", "a PMIx launcher", "PMIX_RANK", None);

static GENERIC_LAUNCHERS: [GenericLauncher; 8] = [
    GenericLauncher::new("horovod", "Horovod", "HOROVOD_RANK", Some("HOROVOD_SIZE")),
    GenericLauncher::new("flux", "Flux", "FLUX_TASK_RANK", Some("FLUX_JOB_SIZE")),
    GenericLauncher::new("jsrun", "jsrun", "JSM_NAMESPACE_RANK", Some("JSM_NAMESPACE_SIZE")),
    GenericLauncher::new("mvapich", "mpirun_rsh", "MPIRUN_RANK", Some("MPIRUN_NPROCS")),
    PMI,
    PMIX,
    GenericLauncher::new("pmi-port", "a PMI launcher", "PMI_ID", None),
    PALS,
];

impl GenericLauncher {
    const fn new(
        keyword: &'static str,
        display_name: &'static str,
        rank: &'static str,
        size: Option<&'static str>,
    ) -> Self {
        Self { keyword, display_name, rank, size }
    }
}

impl Launcher {
    /// Lists the launchers from innermost to outermost: each is commonly started by a later one.
    pub fn list_all() -> impl Iterator<Item = Self> {
        [Self::Torchrun, Self::OpenMpi, Self::Mpich, Self::Trunkline]
            .into_iter()
            .chain(GENERIC_LAUNCHERS.iter().map(Self::Generic))
            .chain([Self::Slurm, Self::PyTorch])
    }

    /// The launcher that `TRUNKLINE_LAUNCHER` names, if that is set.
    pub fn read_override(variables: Variables) -> Result<Option<Self>, LaunchError> {
        const NAME: &str = "TRUNKLINE_LAUNCHER";
        let Some(value) = variables.get(NAME) else { return Ok(None) };
        let list_choices = || Self::list_all().chain([Self::Absent]);
        let detected_launcher =
            list_choices().find(|launcher| launcher.get_keyword() == value.trim());
        detected_launcher.map(Some).ok_or_else(|| {
            let keywords: Vec<_> = list_choices().map(Self::get_keyword).collect();
            build_invalid_error(NAME, value, format!("one of {}", keywords.join(", ")))
        })
    }

    pub fn is_present(self, variables: Variables) -> bool {
        match self {
            Self::Torchrun => variables.has_variable(TORCHRUN_VARIABLE),
            Self::OpenMpi => variables.has_variable(OPEN_MPI_VARIABLE),
            Self::Mpich => variables.has_variable(MPICH_VARIABLE),
            Self::Trunkline => {
                variables.has_variable(TRUNKLINE_VARIABLE)
                    || variables.has_variable("TRUNKLINE_SIZE")
            }
            Self::Generic(generic) => variables.has_variable(generic.rank),
            Self::Slurm => {
                variables.parse_number("SLURM_STEP_ID", 0..=FIRST_SPECIAL_STEP - 1).is_ok()
            }
            // A batch script may export `WORLD_SIZE` for its steps, and is no rank itself.
            Self::PyTorch => {
                variables.has_variable("WORLD_SIZE")
                    && (variables.has_variable("RANK") || variables.has_variable("LOCAL_RANK"))
            }
            Self::Absent => false,
        }
    }

    /// Whether `other` has set this launcher's variables beside its own, as most do for MPI.
    pub fn is_provided_by(self, other: Self, variables: Variables) -> bool {
        let Self::Generic(generic_launcher) = self else { return false };
        let other_rank = other.get_variable_names().and_then(|(rank, _)| variables.get(rank));
        let is_same_rank = other_rank == variables.get(generic_launcher.rank);
        match other {
            Self::Slurm if *generic_launcher == PMIX => {
                variables.get("PMIX_NAMESPACE").is_some_and(|name| name.starts_with("slurm.pmix."))
            }
            Self::Slurm if *generic_launcher == PALS => is_same_rank,
            Self::Slurm if *generic_launcher == PMI => {
                is_same_rank && self.get_size(variables) == other.get_size(variables)
            }
            Self::OpenMpi | Self::Mpich | Self::Generic(_) => {
                is_same_rank
                    && generic_launcher.size.is_none()
                    && other.get_size(variables).is_some()
            }
            _ => false,
        }
    }

    /// Returns a token without spaces that differs between launches and between ranks.
    pub fn get_fingerprint(self, variables: Variables) -> String {
        let (rank, size) = self.get_variable_names().unwrap_or_default();
        let values = [Some(rank), size].map(|name| variables.get(name?));
        let values = values.into_iter().chain([self.get_job_name(variables)]).flatten();
        let words: Vec<_> = [self.get_keyword().to_owned()].into_iter().chain(values).collect();
        words.join(":").replace(' ', "_")
    }

    fn get_keyword(self) -> &'static str {
        match self {
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "openmpi",
            Self::Mpich => "mpich",
            Self::Trunkline => "trunkline",
            Self::Generic(generic) => generic.keyword,
            Self::Slurm => "slurm",
            Self::PyTorch => "pytorch",
            Self::Absent => "none",
        }
    }

    pub fn get_display_name(self) -> &'static str {
        match self {
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "Open MPI's launcher",
            Self::Mpich => "MPICH's launcher",
            Self::Generic(generic) => generic.display_name,
            Self::Slurm => "Slurm",
            Self::PyTorch => "PyTorch's launcher",
            Self::Trunkline | Self::Absent => "the environment",
        }
    }

    /// The variables that hold the rank and, if there is one, the size.
    fn get_variable_names(self) -> Option<(&'static str, Option<&'static str>)> {
        Some(match self {
            Self::Torchrun | Self::PyTorch => ("RANK", Some("WORLD_SIZE")),
            Self::OpenMpi => (OPEN_MPI_VARIABLE, Some("OMPI_COMM_WORLD_SIZE")),
            Self::Mpich => (PMI.rank, PMI.size),
            Self::Trunkline => (TRUNKLINE_VARIABLE, Some("TRUNKLINE_SIZE")),
            Self::Generic(generic) => (generic.rank, generic.size),
            Self::Slurm => ("SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS")),
            Self::Absent => return None,
        })
    }

    /// The number of ranks, if its variables hold a valid one.
    pub fn get_size(self, variables: Variables) -> Option<u32> {
        variables.parse_number(self.get_variable_names()?.1?, 1..=MAX_RANKS).ok()
    }

    /// The variable that shows how many ranks it started, with its value and its keyword.
    pub fn describe_size(self, variables: Variables) -> String {
        let (rank, size) = self.get_variable_names().unwrap_or_default();
        let name = size.unwrap_or(rank);
        format!("{} ({name}={})", self.get_keyword(), variables.get(name).unwrap_or_default())
    }

    pub fn get_rank_and_size(self, variables: Variables) -> Result<(u32, u32), LaunchError> {
        let Some((rank, size)) = self.get_variable_names() else { return Ok((0, 1)) };
        let size = size.ok_or(LaunchError::NoSize {
            launcher: self.get_display_name(),
            rank_variable: rank,
        })?;
        let size = variables.parse_number(size, 1..=MAX_RANKS)?;
        Ok((variables.parse_number(rank, 0..=size - 1)?, size))
    }

    /// A name that none of the user's other running jobs has, if the variables hold one.
    pub fn get_job_name(self, variables: Variables) -> Option<String> {
        match self {
            Self::Torchrun | Self::PyTorch => get_torchrun_job_name(variables),
            Self::OpenMpi => {
                let namespace = variables.get("PMIX_NAMESPACE")?;
                // Open MPI 4's namespace holds only a 16-bit hash, but it also draws a random key.
                let key = variables.get("OMPI_MCA_orte_precondition_transports");
                let suffix = key.as_deref().and_then(|key| key.get(..8));
                Some(match suffix {
                    Some(suffix) => format!("ompi-{namespace}-{suffix}"),
                    None => format!("ompi-{namespace}"),
                })
            }
            Self::Slurm => {
                let (job, step) = (variables.get("SLURM_JOB_ID")?, variables.get("SLURM_STEP_ID")?);
                let restarts = variables.get("SLURM_RESTART_COUNT").unwrap_or_else(|| "0".into());
                Some(format!("slurm-{job}.{step}.{restarts}"))
            }
            Self::Generic(&PMIX) => Some(format!("pmix-{}", variables.get("PMIX_NAMESPACE")?)),
            // Of the launchers that derive from MPICH's, only Intel MPI's identifies a launch.
            Self::Mpich => {
                let uuid = variables.get("I_MPI_HYDRA_UUID")?;
                let group = variables.get("HYDRA_BSTRAP_PGID").unwrap_or_else(|| "0".into());
                Some(format!("impi-{uuid}.{group}"))
            }
            Self::Trunkline | Self::Generic(_) | Self::Absent => None,
        }
    }

    /// The number of the PMI socket or the address of the PMI port, from which the job name is
    /// derived.
    pub fn get_pmi_channel(self, variables: Variables) -> Option<String> {
        match self {
            Self::Mpich => variables.get("PMI_PORT").or_else(|| variables.get("PMI_FD")),
            Self::Generic(&PMI) => variables.get("PMI_FD"),
            _ => None,
        }
    }

    /// Whether its fingerprint differs between two launches of the same size.
    pub fn has_unique_fingerprint(self) -> bool {
        matches!(self, Self::OpenMpi | Self::Generic(&PMIX))
    }

    /// The root node: empty if all ranks are on this one, and `None` if the launcher does not say.
    pub fn get_root(self, variables: Variables, size: u32) -> Result<Option<String>, LaunchError> {
        let is_on_one_node = match self {
            Self::Torchrun | Self::PyTorch => variables.has_number("LOCAL_WORLD_SIZE", size),
            Self::OpenMpi => variables.has_number("OMPI_COMM_WORLD_LOCAL_SIZE", size),
            Self::Mpich => variables.has_number(MPICH_VARIABLE, size),
            Self::Slurm => variables.has_number("SLURM_STEP_NUM_NODES", 1),
            Self::Generic(_) => false,
            Self::Trunkline | Self::Absent => true,
        };
        Ok(match self {
            _ if is_on_one_node || size == 1 => Some(String::new()),
            Self::Torchrun | Self::PyTorch => {
                variables.get("MASTER_ADDR").map(|host| bracket_ipv6_host(&host))
            }
            Self::Slurm => {
                const NODES: &str = "SLURM_STEP_NODELIST";
                let list = variables.get_required_variable(NODES)?;
                let nodes = node_list::expand(&list).map_err(|error| {
                    build_invalid_error(NODES, list, format!("a node list ({error})"))
                })?;
                nodes.into_iter().next()
            }
            _ => None,
        })
    }
}

/// The run id is `none` unless the user chose one, and users reuse theirs. The address of the
/// job's store is unique while it runs. The restart count is left out, as nodes disagree on it.
fn get_torchrun_job_name(variables: Variables) -> Option<String> {
    let run = variables.get(TORCHRUN_VARIABLE).filter(|run| run != "none");
    // Nodes may spell the host differently. If it is the job's root, the port alone is unique there.
    let is_host_root = !variables.has_variable("TRUNKLINE_ROOT")
        && variables.get("LOCAL_WORLD_SIZE") != variables.get("WORLD_SIZE");
    let store = variables.get("MASTER_ADDR").zip(variables.get("MASTER_PORT"));
    let store =
        store.map(
            |(host, port)| {
                if is_host_root { port } else { format!("{}:{port}", bracket_ipv6_host(&host)) }
            },
        );
    let parts: Vec<String> = run.into_iter().chain(store).collect();
    (!parts.is_empty()).then(|| format!("{TORCH_JOB_PREFIX}{}", parts.join("-")))
}

/// Encloses `host` in brackets if it is an IPv6 address, so that a port can follow.
pub fn bracket_ipv6_host(host: &str) -> String {
    if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]") } else { host.to_owned() }
}
