//! Tests that need a second user or an invalid client, and so call the components directly.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use prost::Message;
use std::sync::LazyLock;
use tempfile::TempDir;
use tonic::Code;
use trunkline_proto::grpc::*;
use trunkline_proto::grpc::{HandoffRequest, MemoryKind};
use trunkline_proto::handoff::Request;
use trunkline_proto::shm::{AreaTable, MemoryFile};
use trunkline_proto::shm::{JobKind, Segment};
use trunkline_proto::{FORMAT_VERSION, handoff, socket};

use std::time::Duration;

use trunkline_proto::address::Address;
use trunkline_proto::ids::EndpointNumber;

use super::ControlPlane;
use crate::config::Config;
use crate::credentials::Caller;
use crate::node::SocketLock;

struct TestService {
    control: ControlPlane,
    socket_lock: SocketLock,
}

fn start_service(directory: &TempDir, settings: &[(&str, &str)]) -> TestService {
    let mut config = Config::private(directory);
    settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
    let socket_lock = SocketLock::acquire(config.socket.as_ref().unwrap()).unwrap();
    TestService { control: ControlPlane::start(config, &socket_lock, None).unwrap(), socket_lock }
}

fn get_own_caller() -> Caller {
    Caller { uid: rustix::process::geteuid().as_raw(), pid: std::process::id() }
}

fn get_other_user() -> Caller {
    Caller { uid: get_own_caller().uid + 1, ..get_own_caller() }
}

fn build_open_request(job: &str) -> AttachRequest {
    AttachRequest { format_version: FORMAT_VERSION.into(), job: job.into(), ..Default::default() }
}

fn build_rank_request(rank: u32, size: u32) -> AttachRequest {
    AttachRequest {
        ranked: Some(Ranked { rank, size, ..Default::default() }),
        ..build_open_request("j")
    }
}

/// Memory 0 of every endpoint. None of them uses its ports.
static AREA_FILE: LazyLock<MemoryFile> = LazyLock::new(|| AreaTable::create_file(0).unwrap());

impl TestService {
    /// The socket that stays open, the segment and the other descriptors, or the error text.
    async fn hand_off(
        &self,
        reply: &AttachReply,
        files: &[BorrowedFd<'_>],
    ) -> Result<(UnixStream, OwnedFd, Vec<OwnedFd>), String> {
        let stream =
            UnixStream::connect(socket::get_handoff_socket(self.socket_lock.socket())).unwrap();
        let request = HandoffRequest {
            request: Some(Request::Attach(reply.token.clone())),
            memory_kinds: vec![MemoryKind::Memfd.into()],
        };
        let descriptors = [&[AREA_FILE.as_fd()], files].concat();
        handoff::send(&stream, &request.encode_to_vec(), &descriptors).unwrap();
        let response = tokio::task::spawn_blocking(move || {
            let (error, files) = handoff::receive(&stream).unwrap();
            let mut files = files.into_iter();
            let segment = files.next().ok_or(String::from_utf8(error).unwrap());
            segment.map(|segment| (stream, segment, files.collect()))
        });
        response.await.unwrap()
    }

    #[track_caller]
    fn assert_rejected(
        &self,
        caller: Caller,
        request: AttachRequest,
        code: Code,
        expected_text: &str,
    ) {
        let error = self.control.admission.attach(caller, request).unwrap_err();
        assert!(error.code() == code && error.message().contains(expected_text), "{error:?}");
    }
}

#[tokio::test]
async fn attach_errors_have_their_code_and_name_the_limit() {
    let directory = tempfile::tempdir().unwrap();
    let limits = [
        ("max_endpoints_per_job", "2"),
        ("max_jobs_per_user", "2"),
        ("max_endpoints_per_user", "4"),
    ];
    let service = start_service(&directory, &limits);
    let attach = |caller, request| service.control.admission.attach(caller, request).unwrap();
    let other_version = AttachRequest { format_version: 99, ..build_open_request("j") };
    service.assert_rejected(
        get_own_caller(),
        other_version,
        Code::FailedPrecondition,
        "version 99, but the service",
    );
    service.assert_rejected(
        get_own_caller(),
        build_open_request(&"j".repeat(256)),
        Code::InvalidArgument,
        "1 to 255 bytes, not 256",
    );
    service.assert_rejected(
        get_own_caller(),
        build_rank_request(3, 3),
        Code::InvalidArgument,
        "rank 3 is not below",
    );
    service.assert_rejected(
        get_own_caller(),
        build_rank_request(0, u32::MAX),
        Code::InvalidArgument,
        "1 to 16777216 ranks",
    );
    attach(get_own_caller(), build_rank_request(0, 3));
    attach(get_own_caller(), build_rank_request(0, 3));
    let other_process = Caller { pid: std::os::unix::process::parent_id(), ..get_own_caller() };
    service.assert_rejected(
        other_process,
        build_rank_request(0, 3),
        Code::AlreadyExists,
        "is rank 0 of job \"j\" already",
    );
    service.assert_rejected(
        get_own_caller(),
        build_rank_request(1, 4),
        Code::InvalidArgument,
        "an earlier rank gave it 3",
    );
    attach(get_own_caller(), build_rank_request(1, 3));
    service.assert_rejected(
        get_own_caller(),
        build_rank_request(2, 3),
        Code::ResourceExhausted,
        "max_endpoints_per_job is 2",
    );
    attach(get_own_caller(), build_open_request("second"));
    service.assert_rejected(
        get_own_caller(),
        build_open_request("third"),
        Code::ResourceExhausted,
        "max_jobs_per_user is 2",
    );
    attach(get_own_caller(), build_open_request("second"));
    service.assert_rejected(
        get_own_caller(),
        build_open_request("second"),
        Code::ResourceExhausted,
        "max_endpoints_per_user is 4",
    );
    attach(get_other_user(), build_open_request("third"));
}

#[tokio::test]
async fn staging_is_limited_by_job_and_by_user_until_a_reload() {
    let directory = tempfile::tempdir().unwrap();
    let limits = [
        ("chunk_size", "128KiB"),
        ("max_staging_per_job", "2MiB"),
        ("max_staging_per_user", "3MiB"),
    ];
    let service = start_service(&directory, &limits);
    let attach =
        |caller, job| service.control.admission.attach(caller, build_open_request(job)).unwrap();
    attach(get_own_caller(), "first");
    attach(get_own_caller(), "first");
    let expected_text =
        "\"first\" would have 3.0 MiB of staging on this node, and max_staging_per_job is 2.0";
    service.assert_rejected(
        get_own_caller(),
        build_open_request("first"),
        Code::ResourceExhausted,
        expected_text,
    );
    attach(get_own_caller(), "second");
    service.assert_rejected(
        get_own_caller(),
        build_open_request("second"),
        Code::ResourceExhausted,
        "max_staging_per_user is 3.0",
    );
    attach(get_other_user(), "second");
    let config = service.control.node.config().clone();
    assert!(
        service.control.reload_config(&Config { max_staging_per_user: None, ..config }).is_empty()
    );
    attach(get_own_caller(), "second");
}

#[tokio::test]
async fn another_user_cannot_join_list_or_name_a_job() {
    let directory = tempfile::tempdir().unwrap();
    let service = start_service(&directory, &[]);
    let control = &service.control;
    let own_reply = control.admission.attach(get_own_caller(), build_open_request("j")).unwrap();
    let _attachment = service.hand_off(&own_reply, &[]).await.unwrap();
    assert!(service.hand_off(&own_reply, &[]).await.unwrap_err().contains("used"));
    let other_reply = control.admission.attach(get_other_user(), build_open_request("j")).unwrap();
    assert!(service.hand_off(&other_reply, &[]).await.unwrap_err().contains("unknown"));
    let job = |reply: &AttachReply| Address::from_bytes(&reply.address).unwrap().id().job;
    assert_ne!(job(&own_reply), job(&other_reply));

    let publish = PublishRequest { token: own_reply.token.clone(), name: "n".into() };
    assert_eq!(
        control.admission.publish_name(get_other_user().uid, publish.clone()).unwrap_err().code(),
        Code::NotFound
    );
    control.admission.publish_name(get_own_caller().uid, publish).unwrap();
    let look_up_name = |caller: Caller| control.names.look_up(caller.uid, "n");
    assert_eq!(look_up_name(get_own_caller()).unwrap().to_bytes()[..], own_reply.address);
    assert_eq!(look_up_name(get_other_user()).unwrap_err().code(), Code::NotFound);

    let visible_jobs =
        control.status.get_status(get_other_user().into(), StatusRequest::default()).await.jobs;
    assert_eq!(visible_jobs.iter().map(|job| job.uid).collect::<Vec<_>>(), [get_other_user().uid]);
    assert_eq!(
        control
            .status
            .get_status(get_own_caller().into(), StatusRequest::default())
            .await
            .jobs
            .len(),
        2
    );
}

#[tokio::test]
async fn segment_of_closed_job_is_not_restored() {
    let directory = tempfile::tempdir().unwrap();
    let service = start_service(&directory, &[]);
    let reply =
        service.control.admission.attach(get_own_caller(), build_open_request("j")).unwrap();
    let (session_socket, segment, _) = service.hand_off(&reply, &[]).await.unwrap();
    let job = service.control.jobs.list_jobs().remove(0);
    drop(session_socket);
    while !job.lock_state().is_closed() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let error = job.restore_segment(MemoryFile::from_descriptor(segment).ok()).unwrap_err();
    assert_eq!(error.to_string(), "job \"j\" has ended");
}

/// Otherwise the next service could take a rank's close for a failure of the bootstrap.
#[tokio::test]
async fn journal_shows_the_end_of_the_bootstrap_before_ranks_start() {
    let directory = tempfile::tempdir().unwrap();
    let service = start_service(&directory, &[]);
    let reply = service.control.admission.attach(get_own_caller(), build_rank_request(0, 1));
    let _attachment = service.hand_off(&reply.unwrap(), &[]).await.unwrap();
    let job = service.control.jobs.list_jobs().remove(0);
    while !job.lock_state().ranks().is_placed() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let journal = std::fs::read(service.socket_lock.get_journal_path()).unwrap();
    let mut remaining_bytes = &journal[..];
    let entries =
        std::iter::from_fn(|| JournalEntry::decode_length_delimited(&mut remaining_bytes).ok());
    let mut records = entries.filter_map(|entry| match entry.record? {
        journal_entry::Record::Job(record) => Some(record),
        _ => None,
    });
    let is_complete = |record: &JobRecord| record.bootstrap_status.as_ref().unwrap().node_count > 0;
    assert!(!records.find(is_complete).unwrap().is_placed);
}

#[test]
fn resume_validates_user_slot_token_and_segment() {
    let directory = tempfile::tempdir().unwrap();
    let build_runtime =
        || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (first_reply, (_session_socket, segment, _liveness_lock)) =
        build_runtime().block_on(async {
            let service = start_service(&directory, &[]);
            let reply = service
                .control
                .admission
                .attach(get_own_caller(), build_open_request("j"))
                .unwrap();
            let attachment = service.hand_off(&reply, &[]).await.unwrap();
            (reply, attachment)
        });
    let make_resume_request = |slot| {
        let resume = Resume {
            address: first_reply.address.clone(),
            slot,
            area: first_reply.area,
            lost_peers: 0,
        };
        AttachRequest { resume: Some(resume), ..build_open_request("j") }
    };
    build_runtime().block_on(async {
        let service = start_service(&directory, &[]);
        let stale_token_result = service.hand_off(&first_reply, &[segment.as_fd()]).await;
        assert!(stale_token_result.unwrap_err().contains("the token is unknown"));
        service.assert_rejected(
            get_other_user(),
            make_resume_request(first_reply.slot),
            Code::NotFound,
            "does not expect",
        );
        service.assert_rejected(
            get_own_caller(),
            make_resume_request(first_reply.slot + 1),
            Code::NotFound,
            "does not expect",
        );
        let reply = service
            .control
            .admission
            .attach(get_own_caller(), make_resume_request(first_reply.slot))
            .unwrap();
        let (foreign_segment, regular_file) =
            (Segment::create(JobKind::Open).unwrap(), tempfile::tempfile().unwrap());
        for (files, expected) in [
            (&[][..], "own job's segment"),
            (&[foreign_segment.as_fd()], "own job's segment"),
            (&[regular_file.as_fd()], "not a memfd"),
        ] {
            let error = service.hand_off(&reply, files).await.unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        // An attempt that the client abandons without confirming leaves the resume pending.
        drop(service.hand_off(&reply, &[segment.as_fd()]).await.unwrap());
        let reply = service
            .control
            .admission
            .attach(get_own_caller(), make_resume_request(first_reply.slot))
            .unwrap();
        let (socket, ..) = service.hand_off(&reply, &[segment.as_fd()]).await.unwrap();
        assert_eq!(reply.address, first_reply.address);
        // An abandoned call that is served late does not invalidate the attempt in progress.
        service
            .control
            .admission
            .attach(get_own_caller(), make_resume_request(first_reply.slot))
            .unwrap();
        handoff::send(&socket, &[], &[]).unwrap();
        let job = service.control.jobs.list_jobs().remove(0);
        while job.lock_state().endpoints().has_pending_resume() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let request = PublishRequest { token: reply.token, name: "name".into() };
        service.control.admission.publish_name(get_own_caller().uid, request).unwrap();
        service.assert_rejected(
            get_own_caller(),
            make_resume_request(first_reply.slot),
            Code::Unavailable,
            "still attached",
        );
    });
}

#[test]
fn rank_with_interrupted_handoff_attaches_again_after_restart() {
    let directory = tempfile::tempdir().unwrap();
    let build_runtime =
        || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    build_runtime().block_on(async {
        let TestService { control, socket_lock: _socket_lock } = start_service(&directory, &[]);
        control.admission.attach(get_own_caller(), build_rank_request(0, 2)).unwrap();
        // The state of a service that is killed just before it sends the descriptors.
        control.jobs.list_jobs()[0].simulate_interrupted_handoff(EndpointNumber(0));
    });
    build_runtime().block_on(async {
        let service = start_service(&directory, &[]);
        let reply =
            service.control.admission.attach(get_own_caller(), build_rank_request(0, 2)).unwrap();
        service.hand_off(&reply, &[]).await.unwrap();
    });
}

#[tokio::test]
async fn direct_connection_to_an_endpoint_of_another_user_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    crate::ClusterKey::generate().write(&Config::private(&directory).key_file).unwrap();
    let service = start_service(&directory, &[("transport", "tcp")]);
    let reply =
        service.control.admission.attach(get_own_caller(), build_open_request("j")).unwrap();
    let _session = service.hand_off(&reply, &[]).await.unwrap();
    let id = Address::from_bytes(&reply.address).unwrap().id();
    let get_error_code = async |caller: Caller| {
        let (initiator, uid) = (reply.address.clone(), caller.uid);
        let request = OpenDirectRequest { initiator, job: id.job.0, endpoint: id.number.0, uid };
        service.control.broker.handle_open(request).await.unwrap_err().code()
    };
    // The endpoint's own user gets as far as the check of the trunk.
    assert_eq!(get_error_code(get_own_caller()).await, Code::FailedPrecondition);
    assert_eq!(get_error_code(get_other_user()).await, Code::NotFound);
}
