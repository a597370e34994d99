//! One process of a ranked or open job: paced, verified traffic with every other rank.
//!
//! It panics at a wrong result, and only records an error: it continues with its other peers, and
//! reuses its memory. When its standard input closes it completes its traffic, and closes.

mod access;
mod buffers;
mod collectives;
mod input;
mod messages;
mod session;

use std::path::Path;
use std::time::Duration;

use rand::RngExt;

use self::access::Windows;
use self::collectives::Collectives;
use self::messages::{Receiver, Sender};
use self::session::Session;
use crate::history::{Operation, read_clock};
use crate::plan::JobPlan;

/// The time between two batches of new operations.
const BATCH_INTERVAL: Duration = Duration::from_millis(20);

/// How long a worker that has lost a peer mostly stays attached, so that the peer's transfers can
/// still reach its memory once the nodes have reconnected.
const RECONNECT_DELAY: Duration = Duration::from_millis(2500);

pub fn run_worker(plan: &JobPlan, rank: usize, directory: &Path) {
    std::thread::spawn(input::watch_input);
    let Some(mut session) = Session::attach(plan, rank, directory) else { return };
    let peers = session.list_peers();
    let mut windows = plan.has_access.then(|| Windows::expose(&mut session)).flatten();
    let mut senders: Vec<_> = peers.iter().copied().map(Sender::new).collect();
    let mut receivers: Vec<_> = peers.iter().copied().map(Receiver::new).collect();
    let mut collectives = Collectives::new(plan.has_collectives);
    loop {
        let is_finishing = input::is_finishing();
        senders.iter_mut().for_each(|sender| sender.advance(&mut session, is_finishing));
        receivers.iter_mut().for_each(|receiver| receiver.advance(&mut session, is_finishing));
        collectives.advance(&mut session, is_finishing);
        windows.iter_mut().for_each(|windows| windows.advance(&mut session, is_finishing));
        if plan.has_flushes && session.random.random_bool(0.1) {
            session.call(Operation::Flush, |endpoint| endpoint.flush());
        }
        if senders.iter().all(Sender::is_done)
            && receivers.iter().all(Receiver::is_done)
            && windows.iter().all(Windows::is_done)
            && collectives.is_done()
        {
            break;
        }
        // All workers wake at the same moments, so that the services sleep in between.
        let phase = read_clock().as_nanos() % BATCH_INTERVAL.as_nanos();
        session.make_progress_for(BATCH_INTERVAL - Duration::from_nanos(phase as u64));
    }
    if let Some(windows) = windows {
        windows.revoke(&mut session);
    }
    if session.has_lost_peer() && session.random.random_bool(0.8) {
        session.make_progress_for(RECONNECT_DELAY);
    }
    session.close();
}
