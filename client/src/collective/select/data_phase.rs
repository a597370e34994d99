//! Failure handling for the data phase of a collective.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use crate::borrowed::with_driver;
use crate::{Result, clock};

/// How long a rank keeps polling after the job fails, so that peers can cancel rendezvous sends.
const ABORT_DELAY: Duration = Duration::from_millis(100);

/// Runs the data phase of a collective whose agreement phase has succeeded.
///
/// Any rank may be blocked on any other in this phase, so only a job abort unblocks them all. A
/// rank's death aborts the job; on any other error this rank aborts it by dropping out.
pub(crate) async fn run_data_phase(data: impl Future<Output = Result<()>>) -> Result<()> {
    // Boxed to keep the future small for calls that complete in the agreement phase.
    let data = Box::pin(data);
    with_driver(|driver| driver.set_data_phase(true));
    let result = data.await;
    with_driver(|driver| driver.set_data_phase(false));
    let Err(error) = result else { return Ok(()) };
    let Some(root_failure) = with_driver(|driver| driver.find_root_failure(&error)) else {
        with_driver(|driver| driver.abort(error.clone()));
        return Err(error);
    };
    let mut failed_at = None;
    poll_fn(|_| {
        with_driver(|driver| {
            let is_delay_over = driver.check_job().is_err()
                && clock::elapsed_since(*failed_at.get_or_insert_with(clock::now)) >= ABORT_DELAY;
            let is_done = is_delay_over || driver.check_usable().is_err();
            if is_done { Poll::Ready(()) } else { Poll::Pending }
        })
    })
    .await;
    Err(root_failure)
}
