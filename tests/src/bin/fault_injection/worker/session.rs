//! A worker's endpoint: attaching it, recording the results of its calls, and closing it.

use std::path::Path;
use std::time::{Duration, Instant};

use rand::RngExt;
use trunkline::launcher::Placement;
use trunkline::{AccessError, Departure, Ending, Endpoint, Error, Job, Peer};
use trunkline_proto::socket::find_socket;

use super::buffers::{Memory, Quarantine};
use super::input::wait_for_join_command;
use crate::address_files::{read_address, withdraw_address, write_address};
use crate::history::{Cause, Event, Failure, MemoryKind, Operation, record_event};
use crate::plan::{JobKind, JobPlan, Random};

const RETRY_DELAY: Duration = Duration::from_millis(10);

enum Attachment {
    Ranked(Job),
    Open(Endpoint),
}

pub struct Session<'a> {
    pub plan: &'a JobPlan,
    pub rank: usize,
    pub random: Random,
    pub quarantine: Quarantine,
    attachment: Attachment,
    /// By rank. `None` for this one, and for one of an open job that never had an address.
    peers: Vec<Option<Peer>>,
    has_failed: bool,
    has_lost_peer: bool,
}

fn classify_departure(departure: &Departure, peers: &[Option<Peer>]) -> Failure {
    let rank = peers.iter().position(|peer| *peer == Some(departure.peer));
    let cause = rank.map_or(Cause::Other, |rank| match departure.ending {
        Ending::Died => Cause::Died(rank),
        Ending::Left => Cause::Left(rank),
        Ending::Lost => Cause::Lost(rank),
    });
    Failure { cause, message: departure.to_string() }
}

fn classify_error(error: &Error, peers: &[Option<Peer>]) -> Failure {
    let cause = match error {
        Error::Gone(departure) => return classify_departure(departure, peers),
        Error::ServiceLost(_) => Cause::ServiceLost,
        Error::NotStarted(_) => Cause::NotStarted,
        Error::Access(AccessError::Revoked) => Cause::Revoked,
        Error::Access(AccessError::OutcomeUnknown) => Cause::OutcomeUnknown,
        _ => Cause::Other,
    };
    Failure { cause, message: error.to_string() }
}

fn record_result<T>(
    operation: Operation,
    result: trunkline::Result<T>,
    peers: &[Option<Peer>],
) -> Option<T> {
    record_event(match &result {
        Ok(_) => Event::Succeeded(operation),
        Err(error) => Event::Failed(operation, classify_error(error, peers)),
    });
    result.ok()
}

/// Calls `try_attach` again for as long as no service listens.
fn attach_with_retries<T>(try_attach: impl Fn() -> trunkline::Result<T>) -> Option<T> {
    record_event(Event::Started(Operation::Attach));
    loop {
        match try_attach() {
            Err(Error::NotRunning(_)) => std::thread::sleep(RETRY_DELAY),
            result => return record_result(Operation::Attach, result, &[]),
        }
    }
}

fn join_ranked_job(plan: &JobPlan) -> Option<(Attachment, Vec<Option<Peer>>)> {
    let placement = Placement::from_env().expect("the runner sets the launcher's variables");
    let pending_join = attach_with_retries(|| Job::start_joining(find_socket(), &placement))?;
    wait_for_join_command();
    let peers: Vec<_> = (0..plan.nodes.len()).map(|rank| Some(rank.into())).collect();
    record_event(Event::Started(Operation::Join));
    let job = record_result(Operation::Join, pending_join.wait(), &peers)?;
    Some((Attachment::Ranked(job), peers))
}

fn join_open_job(
    plan: &JobPlan,
    rank: usize,
    directory: &Path,
) -> Option<(Attachment, Vec<Option<Peer>>)> {
    let name = std::env::var("TRUNKLINE_JOB").expect("the runner names the job");
    let Some(mut endpoint) = attach_with_retries(|| Endpoint::open(&name)) else {
        withdraw_address(directory, rank);
        return None;
    };
    write_address(directory, rank, endpoint.address());
    wait_for_join_command();
    record_event(Event::Started(Operation::Join));
    let connect_rank =
        |rank| read_address(directory, rank).map(|address| endpoint.connect(&address));
    let peers = (0..plan.nodes.len()).map(connect_rank).map(Option::transpose).collect();
    let peers = record_result(Operation::Join, peers, &[])?;
    Some((Attachment::Open(endpoint), peers))
}

impl<'a> Session<'a> {
    /// Returns `None` after an error, which it has recorded.
    pub fn attach(plan: &'a JobPlan, rank: usize, directory: &Path) -> Option<Self> {
        let (attachment, peers) = match plan.kind {
            JobKind::Open => join_open_job(plan, rank, directory)?,
            _ => join_ranked_job(plan)?,
        };
        let (random, quarantine) = (plan.derive_random(&[rank as u64]), Quarantine::default());
        Some(Self {
            plan,
            rank,
            random,
            quarantine,
            attachment,
            peers,
            has_failed: false,
            has_lost_peer: false,
        })
    }

    /// The other ranks that have an address.
    pub fn list_peers(&self) -> Vec<usize> {
        let is_peer = |&rank: &usize| rank != self.rank && self.peers[rank].is_some();
        (0..self.peers.len()).filter(is_peer).collect()
    }

    pub fn has_lost_peer(&self) -> bool {
        self.has_lost_peer
    }

    pub fn get_peer(&self, rank: usize) -> Peer {
        self.peers[rank].expect("the rank is from list_peers")
    }

    pub fn get_endpoint(&mut self) -> &mut Endpoint {
        match &mut self.attachment {
            Attachment::Ranked(job) => job,
            Attachment::Open(endpoint) => endpoint,
        }
    }

    pub fn get_job(&mut self) -> &mut Job {
        match &mut self.attachment {
            Attachment::Ranked(job) => job,
            Attachment::Open(_) => panic!("an open job has no collectives"),
        }
    }

    /// Records the end of `operation`, and returns its value if it succeeded.
    pub fn complete<T>(&mut self, operation: Operation, result: trunkline::Result<T>) -> Option<T> {
        self.has_lost_peer |=
            matches!(&result, Err(Error::Gone(departure)) if departure.ending == Ending::Lost);
        if result.is_err() {
            self.record_endpoint_failure();
        }
        record_result(operation, result, &self.peers)
    }

    /// Records once that the whole endpoint has failed, if it has.
    fn record_endpoint_failure(&mut self) {
        // An empty window can be exposed unless it has.
        if !self.has_failed
            && let Err(error) = self.get_endpoint().expose(Vec::<u8>::new())
        {
            record_event(Event::EndpointFailed(classify_error(&error, &self.peers)));
            self.has_failed = true;
        }
    }

    /// Records a blocking call.
    pub fn call<T>(
        &mut self,
        operation: Operation,
        call: impl FnOnce(&mut Endpoint) -> trunkline::Result<T>,
    ) -> Option<T> {
        record_event(Event::Started(operation));
        let result = call(self.get_endpoint());
        self.complete(operation, result)
    }

    /// Zeroed memory, on the heap or in a region at random.
    pub fn allocate(&mut self, len: usize) -> Memory {
        let kind = if self.random.random() { MemoryKind::Heap } else { MemoryKind::Region };
        if kind == MemoryKind::Region {
            match self.get_endpoint().alloc(len) {
                Ok(buffer) => return Memory::Region(buffer),
                Err(error) => drop(self.complete::<()>(Operation::LocalCall, Err(error))),
            }
        }
        Memory::Heap(vec![0; len])
    }

    pub fn make_progress_for(&mut self, duration: Duration) {
        let deadline = Instant::now() + duration;
        let get_remaining_time = || deadline.saturating_duration_since(Instant::now());
        while let Some(departure) = self.get_endpoint().departure(get_remaining_time()) {
            self.record_endpoint_failure();
            record_event(Event::Departure(classify_departure(&departure, &self.peers)));
        }
        // An endpoint that has failed does not wait.
        std::thread::sleep(get_remaining_time());
    }

    pub fn close(mut self) {
        self.record_endpoint_failure();
        record_event(Event::Started(Operation::Close));
        let result = match self.attachment {
            Attachment::Ranked(job) => job.close(),
            Attachment::Open(endpoint) => endpoint.close(),
        };
        record_result(Operation::Close, result, &self.peers);
        self.quarantine.verify_all();
    }
}
