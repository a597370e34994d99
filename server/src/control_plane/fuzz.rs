//! The fuzzing entry point: a real control plane with input from a journal, clients and peers.
//!
//! Its runtime is never driven, so it dials none of the addresses that it is given.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use prost::Message;
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::address::{Address, Contact};
use trunkline_proto::grpc::journal_entry::Record;
use trunkline_proto::grpc::*;
use trunkline_proto::ids::{EndpointId, EndpointNumber, JobInstance, NodeId};

use super::ControlPlane;
use crate::config::Transport;
use crate::credentials::Caller;
use crate::node::{SocketLock, compute_node_id};
use crate::{ClusterKey, Config};

const ENTRY_KIND_COUNT: u8 = 3;
const KIND_COUNT: u8 = ENTRY_KIND_COUNT + 6;
const PEER: NodeId = NodeId(7);
const JOB: JobInstance = JobInstance(1);

/// Each step is a kind of message, and fields that modify a valid one of that kind. Journal entries
/// go first. Returns how many calls were accepted.
pub fn run_steps(steps: &[(u8, &[u8])]) -> usize {
    let directory = tempfile::tempdir().unwrap();
    let config = Config { transport: Transport::Tcp, ..Config::private(&directory) };
    ClusterKey::generate().write(&config.key_file).unwrap();
    let socket_lock = SocketLock::acquire(config.socket.as_ref().unwrap()).unwrap();
    let steps = steps.iter().map(|&(kind, fields)| (kind % KIND_COUNT, fields));
    let (entries, calls): (Vec<_>, Vec<_>) = steps.partition(|(kind, _)| *kind < ENTRY_KIND_COUNT);
    let node = compute_node_id(socket_lock.socket());
    let journal = entries.into_iter().flat_map(|(kind, fields)| encode_entry(node, kind, fields));
    std::fs::write(socket_lock.get_journal_path(), journal.collect::<Vec<_>>()).unwrap();

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _context = runtime.enter();
    let control = ControlPlane::start(config, &socket_lock, None).unwrap();
    calls
        .into_iter()
        .filter(|(kind, fields)| make_call(&control, kind - ENTRY_KIND_COUNT, fields))
        .count()
}

/// Whatever decodes before an error stays.
fn merge_fields<T: Message>(mut valid_message: T, fields: &[u8]) -> T {
    let _ = valid_message.merge(fields);
    valid_message
}

fn build_node_ranks(node: NodeId, job: JobInstance, rank: u32) -> NodeRanks {
    let id = EndpointId { node, job, number: EndpointNumber(rank) };
    NodeRanks {
        address: Address::new(id, Contact::default()).to_bytes().into(),
        ranks: vec![rank, 1],
    }
}

/// One of two nodes with a rank each. A valid step has the second.
fn build_report(fields: &[u8]) -> NodeReport {
    let rank = u32::from(fields.len().is_multiple_of(2));
    let node_ranks = Some(build_node_ranks(
        NodeId(PEER.0 + u64::from(rank)),
        JobInstance((2 + rank).into()),
        rank,
    ));
    let format_version = FORMAT_VERSION.into();
    merge_fields(
        NodeReport {
            format_version,
            job: "j".into(),
            size: 2,
            node_ranks,
            ..NodeReport::default()
        },
        fields,
    )
}

fn encode_entry(node: NodeId, kind: u8, fields: &[u8]) -> Vec<u8> {
    let mut key = JournalKey { writer: node.0, instance: JOB.0, ..JournalKey::default() };
    let record = match kind {
        0 => Record::Job(merge_fields(
            JobRecord { name: "j".into(), size: 2, ..Default::default() },
            fields,
        )),
        1 => {
            let record = merge_fields(EndpointRecord::default(), fields);
            key.number = Some(record.pid);
            Record::Endpoint(EndpointRecord { pid: std::process::id(), ..record })
        }
        _ => {
            (key.is_node_report, key.instance) = (true, fields.len() as u64);
            Record::NodeReport(NodeReportRecord {
                bootstrap_id: 1,
                node_report: Some(build_report(fields)),
            })
        }
    };
    JournalEntry { key: Some(key), record: Some(record) }.encode_length_delimited_to_vec()
}

fn make_call(control: &ControlPlane, kind: u8, fields: &[u8]) -> bool {
    let (caller, node) = (Caller { uid: 0, pid: std::process::id() }, control.node.id());
    let ranked = Some(Ranked { size: 2, ..Ranked::default() });
    let attach = AttachRequest {
        launch: None,
        format_version: FORMAT_VERSION.into(),
        features: u64::MAX,
        job: "new".into(),
        ranked,
        resume: None,
    };
    match kind {
        0 => control.admission.attach(caller, merge_fields(attach, fields)).is_ok(),
        1 => {
            let resume =
                Resume { address: build_node_ranks(node, JOB, 0).address, ..Resume::default() };
            let resume = Some(merge_fields(resume, fields));
            control.admission.attach(caller, AttachRequest { resume, ..attach }).is_ok()
        }
        2 => control.coordinator.handle_report(build_report(fields)).is_ok(),
        3 => control.jobs.list_jobs().last().is_some_and(|job| {
            let nodes =
                vec![build_node_ranks(node, job.instance(), 0), build_node_ranks(PEER, JOB, 1)];
            let placement = Some(Placement { nodes });
            let status = BootstrapStatus {
                joined_count: 2,
                node_count: 2,
                placement,
                ..BootstrapStatus::default()
            };
            job.apply_bootstrap_status(merge_fields(status, fields));
            true
        }),
        4 => {
            let initiator = Some(Identity { node: PEER.0, ..control.node.identity().to_message() });
            let open_request =
                OpenRequest { initiator, attempt: 1, accepts_tcp: true, ..Default::default() };
            is_accepted_or_pending(
                control.connections.handle_open(merge_fields(open_request, fields)),
            )
        }
        _ => {
            let finish_request = FinishRequest { node: PEER.0, attempt: 1, rdma: None };
            is_accepted_or_pending(
                control.connections.handle_finish(merge_fields(finish_request, fields)),
            )
        }
    }
}

/// Runs a call until it would wait.
fn is_accepted_or_pending<T>(call: impl Future<Output = tonic::Result<T>>) -> bool {
    !matches!(pin!(call).poll(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
}

#[test]
fn unmodified_calls_are_accepted() {
    let steps: Vec<_> = (0..KIND_COUNT).map(|kind| (kind, &[][..])).collect();
    assert_eq!(run_steps(&steps), usize::from(KIND_COUNT - ENTRY_KIND_COUNT));
}
