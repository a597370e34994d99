//! Misbehaving clients, which must not affect another job.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rand::Rng;
use rustix::process::Signal;
use trunkline::Source;
use trunkline_proto::grpc::AttachRequest;
use trunkline_proto::shm::{Area, AreaTable};
use trunkline_proto::socket::get_handoff_socket;
use trunkline_proto::{FORMAT_VERSION, handoff};
use trunkline_tests::{Cluster, Process, Traffic, pattern, procfs, wait_until};

use super::{TCP, wait_for_job_count};

/// More than the tables and inboxes of a small job's segment.
const SEGMENT_BYTES: usize = 2 << 20;

/// Overwrites the start of a segment, and the rings and tables of `areas`.
fn corrupt_memory(segment: &File, areas: &[File]) {
    let mut random_bytes = vec![0; 256 << 10];
    for (file, len) in
        areas.iter().map(|area| (area, size_of::<Area>())).chain([(segment, SEGMENT_BYTES)])
    {
        rand::rng().fill_bytes(&mut random_bytes);
        for offset in (0..len as u64).step_by(random_bytes.len()) {
            file.write_all_at(&random_bytes, offset).unwrap();
        }
    }
}

fn open_memfd(rank: &Process, name: &str) -> File {
    File::options().write(true).open(procfs::find_memfd(rank.id(), name)).unwrap()
}

fn assert_other_job_unaffected(cluster: &Cluster, other_job: Traffic) {
    other_job.finish();
    wait_for_job_count(cluster, 0);
    for node in &cluster.nodes {
        assert_eq!(node.get_metric("trunkline_link_breaks_total", &[]), 0.0);
        assert_eq!(node.get_metric("trunkline_healthy", &[]), 1.0);
        assert!(!node.read_log().contains("panicked"), "{}", node.read_log());
    }
}

#[test]
fn corrupted_segment_does_not_affect_other_jobs() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut other_job = Traffic::start(&cluster, "other", &[1, 1]);
    for round in 0..6 {
        let (name, node) = (format!("corrupted{round}"), &cluster.nodes[round % 2]);
        let mut corrupted_job = Traffic::start(&cluster, &name, &[2, 2]);
        let local_ranks = &corrupted_job.ranks.0[round % 2 * 2..][..2];
        let areas: Vec<_> =
            local_ranks.iter().map(|rank| open_memfd(rank, "trunkline-area")).collect();
        corrupt_memory(&open_memfd(&local_ranks[0], "trunkline-job"), &areas);
        // Reports read the job's memory too.
        node.scrape_metrics();
        trunkline_tests::run_command(&mut node.build_cli_command(&["status", "--job", &name]));
        other_job.wait_for_progress(node);
        corrupted_job.ranks.0.iter_mut().for_each(|rank| rank.send_signal(Signal::KILL));
    }
    assert_other_job_unaffected(&cluster, other_job);
}

#[test]
fn garbage_commands_do_not_affect_other_jobs() {
    let cluster = Cluster::start(2, &[TCP]);
    let (node, mut other_job) = (&cluster.nodes[0], Traffic::start(&cluster, "other", &[1, 1]));
    for _ in 0..10 {
        let request = AttachRequest {
            format_version: FORMAT_VERSION.into(),
            job: "garbage".into(),
            ..AttachRequest::default()
        };
        let reply = node.call_grpc(async |mut node| node.attach(request).await).unwrap();
        let session_socket = UnixStream::connect(get_handoff_socket(&node.socket)).unwrap();
        let memory = AreaTable::create_file(0).unwrap();
        let area = [File::from(memory.as_fd().try_clone_to_owned().unwrap())];
        handoff::send_request(
            &session_socket,
            handoff::Request::Attach(reply.token),
            &[memory.into()],
            None,
        )
        .unwrap();
        let (refusal, mut descriptors) = handoff::receive(&session_socket).unwrap();
        assert_eq!(String::from_utf8_lossy(&refusal), "");
        let segment = File::from(descriptors.remove(0));
        for _ in 0..3 {
            corrupt_memory(&segment, &area);
            rustix::io::write(&descriptors[0], &1u64.to_ne_bytes()).unwrap();
            node.scrape_metrics();
        }
        other_job.wait_for_progress(node);
    }
    assert_other_job_unaffected(&cluster, other_job);
}

#[test]
fn stalled_receiver_blocks_only_its_sender() {
    const MESSAGE_COUNT: u64 = 5000;
    let cluster = Cluster::start(2, &[TCP]);
    let mut other_job = Traffic::start(&cluster, "other", &[1, 1]);
    let [mut sender, mut receiver] = [0, 1].map(|node| cluster.open_endpoint(node, "stalled"));
    let peer = sender.connect(&receiver.address()).unwrap();
    let send_thread = std::thread::spawn(move || {
        (0..MESSAGE_COUNT)
            .for_each(|tag| sender.send(peer, tag, &pattern::generate(4000, tag)).unwrap());
        sender.close().unwrap();
    });
    let labels = [("job_name", "stalled"), ("cause", "receiver")];
    wait_until("the sender is blocked", || {
        cluster.nodes[0].get_metric("trunkline_job_held_back_flows", &labels) == 1.0
    });
    (0..10).for_each(|_| other_job.wait_for_progress(&cluster.nodes[1]));
    assert!(!send_thread.is_finished());

    let mut buffer = [0; 4000];
    for tag in 0..MESSAGE_COUNT {
        assert_eq!(
            receiver.recv(Source::Any, trunkline::RecvTag::ANY, &mut buffer).unwrap().tag,
            tag
        );
        pattern::assert_matches(&buffer, tag);
    }
    send_thread.join().unwrap();
    receiver.close().unwrap();
    assert_other_job_unaffected(&cluster, other_job);
}
