//! Delivers the completed sends of a closed endpoint.
//!
//! A completed send to another node may still be in the endpoint's own memory, if its receiver's
//! queue is full. The endpoint then outlives `fi_close` on a thread, which `exit` waits for.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use trunkline::Error;
use trunkline::raw::LibraryThread;

use crate::endpoint::Endpoint;
use crate::error::print_diagnostic;
use crate::sys::register_exit_handler;

/// How long a process waits in `exit` before it prints the reason.
const EXIT_NOTICE_DELAY: Duration = Duration::from_secs(10);

/// The endpoints that are still delivering. `None` while no exit handler is registered.
static DELIVERY_THREADS: Mutex<Option<Vec<DeliveryThread>>> = Mutex::new(None);

struct DeliveryThread {
    /// A forked child inherits the entry without the thread.
    process_id: u32,
    /// Disconnects when the thread has closed the endpoint.
    finished_receiver: Receiver<()>,
}

/// Returns false if complete sends are still undelivered at `deadline`.
pub fn finish_delivery(endpoint: &mut Endpoint, deadline: Option<Instant>) -> bool {
    let result = endpoint.driver().wait_until_delivered(deadline);
    if let Some(Err(error)) = &result
        && !matches!(error, Error::Forked)
    {
        endpoint.client().report_error(error);
    }
    result.is_some()
}

fn lock_deliveries() -> MutexGuard<'static, Option<Vec<DeliveryThread>>> {
    DELIVERY_THREADS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Blocks instead if it cannot start a thread or register the exit handler.
pub fn deliver_in_background(endpoint: Endpoint) {
    let (endpoint_sender, endpoint_receiver) = mpsc::channel::<Endpoint>();
    let (finished_sender, finished_receiver) = mpsc::channel();
    let mut deliveries = lock_deliveries();
    if deliveries.is_some() || register_exit_handler(wait_for_deliveries) {
        let deliveries = deliveries.get_or_insert_default();
        deliveries
            .retain(|delivery| delivery.finished_receiver.try_recv() == Err(TryRecvError::Empty));
        deliveries.push(DeliveryThread { process_id: std::process::id(), finished_receiver });
        // If the thread cannot start, the send below fails.
        let _ = LibraryThread::spawn(move || {
            if let Ok(mut endpoint) = endpoint_receiver.recv() {
                finish_delivery(&mut endpoint, None);
            }
            drop(finished_sender);
        });
    } else {
        drop(endpoint_receiver);
    }
    drop(deliveries);
    if let Err(mpsc::SendError(mut endpoint)) = endpoint_sender.send(endpoint) {
        finish_delivery(&mut endpoint, None);
    }
}

extern "C" fn wait_for_deliveries() {
    let deliveries = lock_deliveries().take().unwrap_or_default();
    for DeliveryThread { process_id, finished_receiver } in deliveries {
        if process_id == std::process::id()
            && finished_receiver.recv_timeout(EXIT_NOTICE_DELAY) == Err(RecvTimeoutError::Timeout)
        {
            print_diagnostic(format_args!(
                "process {process_id} will exit once its completed sends are delivered; their \
                 receiver on another node is not polling, or a service is not responding"
            ));
            let _ = finished_receiver.recv();
        }
    }
}
