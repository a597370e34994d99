//! Closes endpoints and MRs without depending on any peer.
//!
//! Outstanding operations are discarded, as fi_endpoint(3) says.

mod delivery;

use std::time::{Duration, Instant};

use self::delivery::{deliver_in_background, finish_delivery};
use crate::abi::*;
use crate::domain::{Domain, PollTarget};
use crate::endpoint::Endpoint;
use crate::error::{ErrorCode, Result, require};
use crate::ids::EndpointId;
use crate::progress::{stop_progress_thread, wait_until};
use crate::sys::{CallClass, DomainLock};

/// How long each step of a close waits for peers that are making progress.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// No buffer of the application is accessed after this returns.
pub fn close_endpoint(lock: &DomainLock<Domain>, id: EndpointId) -> Result<()> {
    stop_progress_thread(lock, id)?;
    // The application had no completion to wait for, so it regards these as done.
    wait_for_peers(lock, id, |endpoint| !endpoint.has_unreported_writes())?;
    // Under the lock, as another thread may then close an MR and free its memory.
    let mut endpoint = lock.run_control_call(|domain| {
        let mut endpoint = domain.remove_endpoint(id);
        endpoint.client().wake_sleepers();
        endpoint.driver().discard_operations();
        Ok(endpoint)
    })?;
    if !finish_delivery(&mut endpoint, Some(Instant::now() + CLOSE_TIMEOUT)) {
        deliver_in_background(endpoint);
    }
    Ok(())
}

/// No access touches the memory that was registered under `key` after this returns.
pub fn close_region(lock: &DomainLock<Domain>, key: u64) -> Result<()> {
    for id in lock.run_control_call(|domain| Ok(domain.deregister_region(key)))? {
        if !wait_for_peers(lock, id, |endpoint| !endpoint.has_pending_revocations())? {
            lock.run_control_call(|domain| {
                if let Some(endpoint) = domain.find_endpoint(id) {
                    endpoint.driver().detach_revoked_windows();
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// Makes progress until `is_done` or the endpoint is closed. Returns false after [`CLOSE_TIMEOUT`].
fn wait_for_peers(
    lock: &DomainLock<Domain>,
    id: EndpointId,
    is_done: impl Fn(&mut Endpoint) -> bool,
) -> Result<bool> {
    let check =
        |domain: &mut Domain| require(domain.find_endpoint(id).is_none_or(&is_done), FI_EAGAIN);
    let target = PollTarget::Endpoint(id);
    match wait_until(lock, CallClass::Control, target, Some(CLOSE_TIMEOUT), check) {
        Err(ErrorCode(FI_EAGAIN)) => Ok(false),
        result => result.map(|()| true),
    }
}
