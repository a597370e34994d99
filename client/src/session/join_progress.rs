//! Explains on standard error why a ranked job has not started, long before `join_timeout`.

use std::io::Write;
use std::time::Duration;

use trunkline_proto::grpc::StatusRequest;

use super::Session;
use super::rpc::{call_service, connect};

/// How long a rank waits for the others before it prints the reason, once.
pub(crate) const JOIN_WARNING_DELAY: Duration = Duration::from_secs(10);

/// A node that cannot reach the root prints that, and the root's node prints the missing ranks.
pub(crate) fn print_join_warning(session: &Session) {
    if let Some(reason) = describe_delay(session) {
        let (job, rank) = (session.job_name(), session.address().id().number);
        let line = format!(
            "trunkline: rank {} of job {job:?} has waited {JOIN_WARNING_DELAY:?} to start, and \
             fails at join_timeout: {reason}\n",
            rank.0
        );
        std::io::stderr().write_all(line.as_bytes()).ok();
    }
}

fn describe_delay(session: &Session) -> Option<String> {
    let is_rank_zero = session.address().id().number.0 == 0;
    let is_first_on_node = session.slot().0 == 0;
    if !is_first_on_node && !is_rank_zero {
        return None;
    }
    let request = StatusRequest { job: session.job_name().into(), ..StatusRequest::default() };
    let stream = connect(session.connection().socket()).ok()?;
    let status = call_service(stream, async |mut node| node.status(request).await).ok()?;
    let job = status.jobs.into_iter().find(|job| job.phase == "gathering")?;
    if job.missing_ranks.is_empty() {
        return Some(job.problem).filter(|problem| is_first_on_node && !problem.is_empty());
    }
    // If rank 0 is among the missing ranks, the root's node reports them. Only it has a `problem`.
    let is_rank_zero_missing = job.missing_ranks.split([',', '-']).next() == Some("0");
    (is_rank_zero || is_rank_zero_missing && !job.problem.is_empty()).then(|| {
        format!(
            "missing ranks: {}; each must join with this job name, the same root and user id {}",
            job.missing_ranks,
            rustix::process::getuid().as_raw()
        )
    })
}
