//! What follows `MPI_Init`: all ranks agree on what they will do, open the doorbell, and join a
//! ranked job for their collectives. If any rank cannot take part in one of the two, none does.

mod hydra;
mod presence;
mod tree;

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use trunkline::launcher::{Placement, get_job_label};
use trunkline::{Endpoint, Job, Joining};
use trunkline_proto::socket::find_socket;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub use self::presence::Presence;
use self::tree::StartTree;
use super::collectives::Collectives;
use super::library::Library;
use super::library::symbol::{is_library_loaded, is_provider_loaded};
use super::wait::{self, Doorbell};
use crate::report::print_line;
use crate::switches::Switch;

/// All ranks have attached before this starts, so it expires only if their services cannot connect.
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
const FIRST_JOIN_POLL_INTERVAL: Duration = Duration::from_micros(100);
/// Leaves space for the suffix within the 255 bytes of a job's name.
const MAX_LABEL_BYTES: usize = 200;
/// With one of these in the process, a buffer may be in device memory.
const GPU_LIBRARIES: [&std::ffi::CStr; 3] =
    [c"libcuda.so.1", c"libhsa-runtime64.so.1", c"libze_loader.so.1"];

/// What each rank proposes. The bitwise AND combines two of them. The flags are 0 or 1.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Proposal {
    /// A hash of the node and its complement. They stay complementary if all hashes are equal.
    node_hashes: [[u8; 8]; 2],
    has_all_ranks: u8,
    is_enabled: u8,
    is_supported: u8,
    is_serialized: u8,
}

/// What rank 0 decides. The strings are padded with NULs.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Decision {
    proposal: Proposal,
    launch_id: [u8; 8],
    /// Empty if the ranks do not join a job.
    job: [u8; 256],
    root: [u8; 272],
}

/// Call it once `MPI_Init` has succeeded.
pub fn start(presence: &Presence) {
    let library = match Library::initialize() {
        Ok(library) => library,
        Err(path) => {
            return print_line(format_args!("{path} has an unknown ABI; it runs all collectives"));
        }
    };
    let (rank, size) = (library.get_world_rank() as usize, library.get_size(library.world()));
    if size == 1 {
        return;
    }
    if rank == 0 && !is_provider_loaded() {
        print_line(
            "the MPI library has not loaded the libfabric provider, and uses its own transports",
        );
    }
    super::send_buffers::start_sharing(library);
    let tree = StartTree::new(library, presence, rank, size);
    let mut decision = Decision::new_zeroed();
    decision.proposal = create_proposal(library, &tree);
    tree.reduce(decision.proposal.as_mut_bytes());
    if rank == 0
        && let Err(reason) = complete_decision(&mut decision)
    {
        report_fallback(&reason);
    }
    tree.broadcast(decision.as_mut_bytes());
    if decision.proposal.has_all_ranks == 0 {
        return;
    }

    let launch_id = u64::from_le_bytes(decision.launch_id);
    // A blocked rank rings the doorbell from within the provider.
    let doorbell = is_provider_loaded().then(|| Doorbell::open(launch_id).ok()).flatten();
    let joining = attach(&decision, rank, size);
    let [has_doorbell, has_attached] = tree.check_all([doorbell.is_some(), joining.is_some()]);
    Doorbell::remove_name(launch_id);
    if let Some(doorbell) = doorbell.filter(|_| has_doorbell) {
        wait::configure(doorbell, library.is_thread_multiple());
    }
    let Some(joining) = joining.filter(|_| has_attached) else { return };

    let job = wait_for_job(library, joining).inspect_err(|reason| report_fallback(reason));
    let collectives = job.ok().and_then(|job| Collectives::new(library, job));
    let has_own_cpu = collectives.as_ref().is_some_and(Collectives::has_own_cpu);
    let [has_joined, has_own_cpus] = tree.check_all([collectives.is_some(), has_own_cpu]);
    if let Some(collectives) = collectives.filter(|_| has_joined) {
        collectives.install(decision.proposal.is_serialized != 0, !has_own_cpus);
    }
}

fn report_fallback(reason: &str) {
    print_line(format_args!("the MPI library runs all collectives: {reason}"));
}

fn create_proposal(library: &Library, tree: &StartTree) -> Proposal {
    let mut hasher = DefaultHasher::new();
    rustix::system::uname().nodename().hash(&mut hasher);
    std::fs::metadata(find_socket())
        .map(|socket| (socket.dev(), socket.ino()))
        .ok()
        .hash(&mut hasher);
    let has_gpu = GPU_LIBRARIES.into_iter().any(is_library_loaded);
    Proposal {
        node_hashes: [hasher.finish(), !hasher.finish()].map(u64::to_le_bytes),
        has_all_ranks: tree.has_all_neighbours().into(),
        is_enabled: Switch::Collectives.is_enabled().into(),
        is_supported: (!has_gpu && !library.is_fault_tolerant()).into(),
        is_serialized: (!library.is_thread_multiple()).into(),
    }
}

/// Names the launch, and the job unless it returns the reason why there is none.
fn complete_decision(decision: &mut Decision) -> Result<(), String> {
    let (proposal, launch_id) =
        (decision.proposal, RandomState::new().hash_one(std::process::id()));
    decision.launch_id = launch_id.to_le_bytes();
    if proposal.is_enabled == 0 {
        return Ok(());
    } else if proposal.has_all_ranks == 0 {
        return Err(
            "the launch has several commands, which may not all run under `trunkline exec`".into(),
        );
    } else if proposal.is_supported == 0 {
        return Err("the program uses a GPU or fault tolerance".into());
    }
    let mut label = get_job_label();
    while label.len() > MAX_LABEL_BYTES {
        label.pop();
    }
    let job = format!("{label}#collectives-{:08x}", launch_id as u32);
    let [hash, complement] = proposal.node_hashes.map(u64::from_le_bytes);
    let root = if hash == !complement { String::new() } else { find_root(&job)? };
    let root_field = decision.root.get_mut(..root.len());
    root_field
        .ok_or(format!("TRUNKLINE_ROOT has {} bytes", root.len()))?
        .copy_from_slice(root.as_bytes());
    decision.job[..job.len()].copy_from_slice(job.as_bytes());
    Ok(())
}

/// Returns the address at which other nodes reach this node's service.
fn find_root(job: &str) -> Result<String, String> {
    if let Some(root) = std::env::var("TRUNKLINE_ROOT").ok().filter(|root| !root.is_empty()) {
        return Ok(root);
    }
    let endpoint = Endpoint::open(&format!("{job}-root")).map_err(|error| error.to_string())?;
    let socket = endpoint.address().contact().sockets().next();
    socket.map(|socket| socket.to_string()).ok_or("the service of rank 0 has no cluster key".into())
}

fn attach(decision: &Decision, rank: usize, size: usize) -> Option<Joining> {
    let read_text = |bytes| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
    let (job, root) = (read_text(&decision.job), read_text(&decision.root));
    if job.is_empty() {
        return None;
    }
    let placement =
        Placement { job, rank: rank as u32, size: size as u32, root, preconnect: false };
    let result = Job::start_joining(find_socket(), &placement);
    // One line is enough for the usual case, in which the only node has no service.
    let is_reported = |error: &trunkline::Error| {
        rank == 0 || !matches!(error, trunkline::Error::NotRunning { .. })
    };
    if let Some(error) = result.as_ref().err().filter(|error| is_reported(error)) {
        report_fallback(&format!("rank {rank}: {error}"));
    }
    result.ok()
}

fn wait_for_job(library: &Library, mut joining: Joining) -> Result<Job, String> {
    let start = Instant::now();
    while !joining.is_ready().map_err(|error| error.to_string())? {
        if start.elapsed() >= JOIN_TIMEOUT {
            return Err(format!(
                "the nodes' services have not met within {JOIN_TIMEOUT:?}; set TRUNKLINE_ROOT"
            ));
        }
        // This rank's last message in the tree may still need that.
        library.make_progress();
        std::thread::sleep(FIRST_JOIN_POLL_INTERVAL + start.elapsed() / 8);
    }
    joining.wait().map_err(|error| error.to_string())
}
