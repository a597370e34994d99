//! `trunkline drain` with a timeout, and its cancellation.

use trunkline_proto::grpc::{DrainRequest, SlurmJob};
use trunkline_tests::{Cluster, run_command};

#[test]
fn drain_names_the_jobs_that_outlast_its_timeout() {
    let cluster = Cluster::start(1, &[]);
    let (node, _endpoint) = (&cluster.nodes[0], cluster.open_endpoint(0, "long-running"));
    let mut drain = node.build_cli_command(&["drain", "--timeout=300ms"]);
    // Without squeue, there is no Slurm job to wait for.
    let error = run_command(drain.env("PATH", cluster.directory())).expect_failure();
    assert!(error.contains("these have not ended: long-running of "), "{error}");
    assert!(!error.contains("Slurm") && node.get_status()["draining"] == true, "{error}");
}

#[test]
fn end_of_a_slurm_job_does_not_undo_a_cancellation() {
    let cluster = Cluster::start(1, &[]);
    let (node, jobs) = (&cluster.nodes[0], [1, 2].map(|id| SlurmJob { id, uid: 0 }));
    let send_request = |request: DrainRequest| {
        node.call_grpc(async |mut node| node.drain(request).await).unwrap();
        node.get_status()["draining"] == true
    };
    let report_end = |job| DrainRequest { ended_slurm_jobs: vec![job], ..Default::default() };
    assert!(send_request(DrainRequest { slurm_jobs: jobs.into(), ..Default::default() }));
    assert!(send_request(report_end(jobs[0])));
    assert!(!send_request(DrainRequest { cancel: true, ..Default::default() }));
    assert!(!send_request(report_end(jobs[1])));
    assert!(node.read_log().contains("except_slurm_jobs=[2]"), "{}", node.read_log());
}
