//! Memory by descriptor: registered memfds, peers that `/proc` does not show, and resource limits.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread::scope;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::Signal;
use trunkline::{Address, Error, SharedMemory, Source};
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::features::Features;
use trunkline_proto::grpc::AttachRequest;
use trunkline_tests::mpi::{Mpi, MpiCluster};
use trunkline_tests::{
    Cluster, Process, Ranks, find_program, for_each_mpi, pattern, run_command, wait_until,
};

/// Runs its arguments with limits that batch systems commonly set.
const WITH_ULIMITS: [&str; 4] =
    ["bash", "-c", r#"ulimit -f 20000000 -v 1000000 && exec "$@""#, "bash"];

#[test]
fn memory_created_before_attach_is_accessed_in_place_across_restart() {
    const LEN: usize = (3 << 20) + 5;
    let mut memory = SharedMemory::<u8>::new(LEN).unwrap();
    memory.copy_from_slice(&pattern::generate(LEN, 1));
    let mut cluster = Cluster::start(2, &["transport=tcp"]);
    let [mut owner, mut local, mut remote] = [0, 0, 1].map(|node| cluster.open_endpoint(node, "j"));
    let buffer = owner.register(memory).unwrap();
    let window = owner.expose_mut(buffer).unwrap();
    let (handle, mut received) = (window.handle(), vec![0u8; LEN]);

    // The owner makes no call, so its window must be a region.
    for (seed, peer) in [(1, &mut local), (2, &mut remote)] {
        peer.get(&handle, 0, &mut received).unwrap();
        pattern::assert_matches(&received, seed);
        peer.put(&handle, 0, &pattern::generate(LEN, seed + 1)).unwrap();
    }

    cluster.nodes[0].restart();
    scope(|scope| {
        let reader = scope.spawn(|| remote.get(&handle, 0, &mut received).unwrap());
        while !reader.is_finished() {
            owner.progress();
            std::thread::yield_now();
        }
    });
    pattern::assert_matches(&received, 3);
    pattern::assert_matches(&owner.revoke(window).unwrap(), 3);
}

#[test]
#[allow(unsafe_code, reason = "it tests an unsafe constructor")]
fn foreign_memfd_needs_seal_and_keeps_its_contents() {
    let file = File::from(memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap());
    file.write_all_at(b"before", 0).unwrap();
    // SAFETY: this test accesses the file only while it does not borrow the memory.
    let map_file =
        || unsafe { SharedMemory::<u8>::from_memfd(file.try_clone().unwrap().into(), 6) };
    assert!(map_file().err().unwrap().to_string().contains("F_SEAL_SHRINK"));
    fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();

    let cluster = Cluster::start(1, &[]);
    let [mut endpoint, mut other] = [0, 0].map(|node| cluster.open_endpoint(node, "j"));
    let mut buffer = endpoint.register(map_file().unwrap()).unwrap();
    assert_eq!(&buffer[..], b"before");
    buffer.copy_from_slice(b"latest");
    drop((buffer, endpoint));
    wait_until("the endpoint has ended", || {
        other.progress();
        cluster.nodes[0].get_status()["endpoint_count"] == 1
    });
    let mut contents = [0; 6];
    file.read_exact_at(&mut contents, 0).unwrap();
    assert_eq!(&contents, b"latest");
}

#[test]
fn registered_memories_are_limited_in_count_and_size() {
    let cluster = Cluster::start(1, &["region_limit=8MiB"]);
    let mut endpoint = cluster.open_endpoint(0, "j");
    let mut register_memory =
        |len| endpoint.register(SharedMemory::<u8>::new(len).unwrap()).map(drop);
    let error = register_memory(9 << 20).unwrap_err();
    assert!(error.to_string().contains("region_limit"), "{error}");
    (0..15).for_each(|_| register_memory(5 << 20).unwrap());
    let error = register_memory(1).unwrap_err();
    assert!(matches!(&error, Error::Invalid(text) if text.contains("15")), "{error}");
}

#[test]
fn ranks_in_separate_pid_namespaces_map_each_other_through_service() {
    let cluster = Cluster::start(1, &[]);
    let ranks = (0..2).map(|rank| {
        let mut command = cluster.build_rank_command(0, "contained", (rank, 2), "unshare");
        command.args(["--map-root-user", "--pid", "--kill-child"]);
        Process::start(command.arg(find_program("conformance")).arg("--light"))
    });
    assert!(Ranks(ranks.collect()).expect_success().contains("conform"));
}

#[test]
fn unknown_feature_bits_are_ignored() {
    let cluster = Cluster::start(1, &[]);
    for (features, expected) in [(u64::MAX, Features::SUPPORTED.0), (1 << 63, 0)] {
        let (format_version, job) = (FORMAT_VERSION.into(), "j".into());
        let request = AttachRequest { format_version, job, features, ..Default::default() };
        let reply = cluster.nodes[0].call_grpc(async |mut node| node.attach(request).await);
        assert_eq!(reply.unwrap().features, expected);
    }
}

#[test]
fn services_and_ranks_run_under_file_size_and_address_space_limits() {
    let mut cluster = Cluster::start(0, &[]);
    (0..2).for_each(|_| cluster.add_node(&WITH_ULIMITS, &["transport=tcp"]));
    let program = find_program("conformance");
    let arguments = [&WITH_ULIMITS[1..], &[program.to_str().unwrap(), "--light"]].concat();
    let output =
        cluster.launch_job("limited", &[2, 1], WITH_ULIMITS[0], &arguments).expect_success();
    assert!(output.contains("conform"), "{output}");
}

#[test]
fn too_small_file_size_limit_is_an_error_and_no_signal() {
    let cluster = Cluster::start(1, &[]);
    let mut command = cluster.nodes[0].build_command("bash");
    command.args(["-c", r#"ulimit -f 1000 && exec "$0""#]).arg(find_program("conformance"));
    let error = run_command(&mut command).expect_failure();
    assert!(error.contains("ulimit -f allows 1024000 bytes"), "{error}");
}

fn mpi_ranks_run_under_file_size_and_address_space_limits(mpi: Mpi) {
    let mpi_cluster = MpiCluster::start();
    let (program, mut launcher) =
        (mpi_cluster.compile_program(mpi, "standard"), mpi_cluster.build_launcher(mpi, [2, 1]));
    launcher.args(WITH_ULIMITS).arg(program).arg("accumulates");
    let output = mpi_cluster.check_traffic(true, || run_command(&mut launcher).expect_success());
    assert!(output.contains("accumulates passed"), "{output}");
}

fn mpi_rank_maps_little_more_than_on_native_transports(mpi: Mpi) {
    const MAX_EXTRA_KIB: u64 = 64 << 10;
    let mpi_cluster = MpiCluster::start();
    let program = mpi_cluster.compile_program(mpi, "address_space");
    let measure_kib = |mut launcher: std::process::Command| -> u64 {
        // glibc would reserve 64 MiB for each thread, which it does without when `ulimit -v` is near.
        launcher.args(["env", "MALLOC_ARENA_MAX=1"]);
        run_command(launcher.arg(&program)).expect_success().trim().parse().unwrap()
    };
    let native_kib = measure_kib(mpi_cluster.build_native_launcher(mpi, [2, 1]));
    let kib =
        mpi_cluster.check_traffic(true, || measure_kib(mpi_cluster.build_launcher(mpi, [2, 1])));
    println!("{mpi:?}: {kib} KiB, and {native_kib} KiB on its own transports");
    assert!(kib <= native_kib + MAX_EXTRA_KIB);
}

for_each_mpi!(
    mpi_ranks_run_under_file_size_and_address_space_limits,
    mpi_rank_maps_little_more_than_on_native_transports
);

#[test]
fn failed_endpoint_does_not_read_inbox_of_its_successor() {
    const MESSAGE_COUNT: u64 = 2000;
    let mut cluster = Cluster::start(1, &["restart_timeout=200ms", "fast_ring_peers=0"]);
    let [mut failed_endpoint, mut sender] = [0, 0].map(|node| cluster.open_endpoint(node, "j"));
    cluster.nodes[0].stop(Signal::KILL);
    assert!(matches!(
        failed_endpoint.recv::<u8>(Source::Any, 0, &mut []),
        Err(Error::ServiceLost(_))
    ));
    cluster.nodes[0].restart();
    wait_until("the failed endpoint's slot is free", || {
        sender.progress();
        cluster.nodes[0].get_status()["endpoint_count"] == 1
    });
    let mut successor = cluster.open_endpoint(0, "j");
    let get_slot = |address: Address| address.id().number.open_slot();
    assert_eq!(get_slot(successor.address()), get_slot(failed_endpoint.address()));

    let peer = sender.connect(&successor.address()).unwrap();
    for tag in 0..MESSAGE_COUNT {
        drop(sender.isend(peer, tag, pattern::generate(1000, tag)));
        failed_endpoint.progress();
    }
    for tag in 0..MESSAGE_COUNT {
        let receive = successor.irecv(Source::Any, tag, vec![0u8; 1000]);
        wait_until("the message has arrived", || {
            sender.progress();
            successor.test(&receive)
        });
        pattern::assert_matches(&successor.wait(receive).1, tag);
    }
}
