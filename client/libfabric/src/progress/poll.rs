//! Progress in the application's own polling and blocking calls.

use std::time::{Duration, Instant};

use trunkline::raw::{BackoffStep, Driver};

use super::idle::{self, IdleSleep, PollSummary};
use super::sleep::PreparedSleep;
use crate::abi::*;
use crate::domain::{Domain, PollTarget, count_open_endpoints};
use crate::error::{ErrorCode, Result};
use crate::sys::{CallClass, DomainLock};

/// Makes progress and then calls `read`. If nothing has happened, the thread may yield or sleep.
#[inline]
pub fn poll_once<T>(
    lock: &DomainLock<Domain>,
    target: PollTarget,
    read: impl FnOnce(&mut Domain) -> Result<T>,
) -> Result<T> {
    let (result, summary) = lock.run_data_call(|domain| {
        domain.make_progress(target);
        // An error entry does not count as progress: it may be from a peek that found no message.
        let result = read(domain);
        let summary = summarize_poll(domain, target, result.is_ok());
        Ok((result, summary))
    })?;
    if let Some(sleep) = summary.and_then(idle::pause_if_idle) {
        let prepared_sleep = lock.run_data_call(|domain| {
            let mut has_progress = false;
            domain.for_each_bound_endpoint(target, |mut endpoint| {
                has_progress |= endpoint.client().has_progress();
            });
            Ok(if has_progress { None } else { PreparedSleep::prepare(domain, target) })
        })?;
        match sleep {
            IdleSleep::Short(timeout) => {
                prepared_sleep.inspect(|prepared_sleep| prepared_sleep.sleep(timeout));
                idle::record_sleep(timeout);
            }
            IdleSleep::Long => PreparedSleep::sleep_long(prepared_sleep.as_ref()),
        }
    }
    result
}

/// Makes progress until `read` returns something other than `FI_EAGAIN`, or `timeout` expires.
pub fn wait_until<T>(
    lock: &DomainLock<Domain>,
    class: CallClass,
    target: PollTarget,
    timeout: Option<Duration>,
    mut read: impl FnMut(&mut Domain) -> Result<T>,
) -> Result<T> {
    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    let (mut backoff, mut last_step) = (Driver::create_backoff(), BackoffStep::Spun);
    loop {
        let mut prepared_sleep = None;
        let result = lock.run_call(class, |domain| {
            domain.make_progress(target);
            // Before the read, so that any event after the read ends the sleep.
            if last_step == BackoffStep::Sleep {
                prepared_sleep = PreparedSleep::prepare(domain, target);
            }
            if let Some(summary) = summarize_poll(domain, target, false)
                && summary.has_progress
            {
                backoff.set_oversubscribed(summary.ranks_per_cpu > 1);
                backoff.reset();
            }
            read(domain)
        });
        let remaining = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if !matches!(result, Err(ErrorCode(FI_EAGAIN))) || remaining == Some(Duration::ZERO) {
            return result;
        }
        match prepared_sleep {
            Some(prepared_sleep) => prepared_sleep.sleep(remaining.unwrap_or(Duration::MAX)),
            None => last_step = backoff.wait_step(),
        }
    }
}

/// Clears the bound endpoints' progress flags. Returns `None` if `target` has no such endpoint.
#[inline]
fn summarize_poll(
    domain: &mut Domain,
    target: PollTarget,
    mut has_progress: bool,
) -> Option<PollSummary> {
    domain.for_each_bound_endpoint(target, |mut endpoint| {
        has_progress |= endpoint.client().take_progress();
    });
    let first_id = *domain.get_bound_endpoints(&target).first()?;
    let mut endpoint = domain.get_endpoint(first_id);
    has_progress = has_progress || endpoint.driver().yield_to_engines(count_open_endpoints());
    let ranks_per_cpu = endpoint.client().get_ranks_per_cpu(count_open_endpoints);
    let endpoint_address = std::ptr::from_ref(endpoint.driver()).addr();
    Some(PollSummary { endpoint_address, has_progress, ranks_per_cpu })
}
