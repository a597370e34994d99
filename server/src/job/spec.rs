//! The immutable parameters of a job.

use trunkline_proto::grpc::Launch;
use trunkline_proto::ids::{JobInstance, is_name_scoped_by_root};
use trunkline_proto::shm::JobKind;

/// What `trunkline exec` appends to the name of an MPI job, for the job that runs its collectives.
const COLLECTIVES_MARKER: &str = "#collectives-";

/// The key by which a new endpoint finds its job.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct JobKey {
    pub uid: u32,
    pub name: String,
    pub is_ranked: bool,
    /// The root of a ranked job whose name is unique only there.
    root_scope: Option<String>,
}

impl JobKey {
    /// `root` is `None` for an open job.
    pub(crate) fn new(uid: u32, name: String, root: Option<&str>) -> Self {
        let root_scope = root.filter(|_| is_name_scoped_by_root(&name)).map(str::to_owned);
        Self { uid, name, is_ranked: root.is_some(), root_scope }
    }

    /// The name in status, metrics and the log, where an MPI job's collectives are part of that job.
    pub(crate) fn get_display_name(&self) -> &str {
        self.name.split_once(COLLECTIVES_MARKER).map_or(&self.name, |(name, _)| name)
    }

    pub(crate) fn is_for_collectives(&self) -> bool {
        self.name.contains(COLLECTIVES_MARKER)
    }

    /// Whether both are parts of one MPI job.
    pub(crate) fn is_same_mpi_job(&self, other: &Self) -> bool {
        let keys = [self, other];
        keys.iter().any(|key| key.is_for_collectives())
            && keys.iter().all(|key| key.is_for_collectives() || !key.is_ranked)
            && (self.uid, self.get_display_name()) == (other.uid, other.get_display_name())
    }

    /// Whether both are jobs of one program: of one user, with names that are equal up to any `#`.
    pub(crate) fn is_same_launch(&self, other: &Self) -> bool {
        self.uid == other.uid && self.name.split('#').next() == other.name.split('#').next()
    }
}

/// What a ranked job's first endpoint on this node requested.
pub(crate) struct RankedSpec {
    pub size: u32,
    pub root: String,
    pub preconnect: bool,
}

pub(crate) struct JobSpec {
    pub instance: JobInstance,
    pub key: JobKey,
    /// `None` for an open job.
    pub ranked: Option<RankedSpec>,
    /// What its first endpoint on this node declared.
    pub launch: Launch,
}

impl JobSpec {
    pub(crate) fn get_kind(&self) -> JobKind {
        self.ranked.as_ref().map_or(JobKind::Open, |ranked| JobKind::Ranked(ranked.size))
    }

    pub(crate) fn needs_preconnect(&self) -> bool {
        self.ranked.as_ref().is_some_and(|ranked| ranked.preconnect)
    }
}
