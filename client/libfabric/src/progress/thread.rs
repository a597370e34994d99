//! Starts and stops the thread that serves an endpoint while the application does not poll it.

use std::sync::Arc;

use trunkline::raw::{ProgressStep, ProgressThread};

use super::sleep::PreparedSleep;
use crate::abi::FI_ENOMEM;
use crate::domain::{Domain, PollTarget};
use crate::error::{ErrorCode, Result};
use crate::ids::EndpointId;
use crate::sys::DomainLock;

/// Starts a thread for each endpoint that needs one and has none.
pub fn start_progress_threads(lock: &Arc<DomainLock<Domain>>) -> Result<()> {
    let is_needed = lock.run_control_call(|domain| {
        Ok(domain.iter_endpoints().any(|(_, endpoint)| endpoint.needs_progress_thread()))
    })?;
    if !is_needed {
        return Ok(());
    }
    lock.disable_bypass()?;
    lock.run_control_call(|domain| {
        for (id, endpoint) in domain.iter_endpoints() {
            if endpoint.needs_progress_thread() {
                let lock = lock.clone();
                let thread = ProgressThread::spawn(endpoint.driver().create_sleeper(), move || {
                    let step = lock.run_data_call(|domain| Ok(run_progress_step(domain, id)));
                    step.unwrap_or(ProgressStep::Exit)
                });
                endpoint.set_progress_thread(thread.or(Err(ErrorCode(FI_ENOMEM)))?);
            }
        }
        Ok(())
    })
}

/// Disables the endpoint, and stops its thread if it has one.
pub fn stop_progress_thread(lock: &DomainLock<Domain>, id: EndpointId) -> Result<()> {
    let thread = lock.run_control_call(|domain| Ok(domain.get_endpoint(id).disable()))?;
    thread.into_iter().for_each(ProgressThread::stop);
    Ok(())
}

fn run_progress_step(domain: &mut Domain, id: EndpointId) -> ProgressStep {
    let mut endpoint = domain.get_endpoint(id);
    if endpoint.take_polled_flag() || !endpoint.is_enabled() {
        return ProgressStep::Standby;
    }
    // Preparing a sleep also polls the driver.
    endpoint.driver().set_background(true);
    let sleep = PreparedSleep::prepare(domain, PollTarget::Endpoint(id));
    let mut endpoint = domain.get_endpoint(id);
    endpoint.report_all_events();
    endpoint.driver().set_background(false);
    ProgressStep::Polled(sleep.map(|sleep| sleep.timeout()))
}
