//! The runner's commands: a byte on standard input continues the join, and its end finishes the job.

use std::io::Read;
use std::sync::Once;

use trunkline_tests::WAIT_TIMEOUT;

static HAS_BYTE: Once = Once::new();
static HAS_ENDED: Once = Once::new();

/// Runs in a thread of its own. It also bounds the life of a worker whose runner has died.
pub fn watch_input() {
    for event in [&HAS_BYTE, &HAS_ENDED] {
        let _ = std::io::stdin().read_exact(&mut [0]);
        event.call_once(|| ());
    }
    std::thread::sleep(WAIT_TIMEOUT);
    eprintln!("still running {WAIT_TIMEOUT:?} after its standard input closed");
    std::process::exit(1);
}

pub fn wait_for_join_command() {
    HAS_BYTE.wait();
}

pub fn is_finishing() -> bool {
    HAS_ENDED.is_completed()
}
