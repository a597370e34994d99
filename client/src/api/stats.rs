//! Returns and prints an endpoint's message counts.

use std::io::Write;

use crate::Endpoint;
use crate::driver::Stats;

impl Endpoint {
    /// What this endpoint has sent so far.
    pub fn stats(&self) -> Stats {
        self.driver.get_stats()
    }

    pub(super) fn print_stats_if_enabled(&mut self) {
        if std::env::var_os("TRUNKLINE_STATS").is_some_and(|value| value == "1")
            && !std::thread::panicking()
            && !self.driver.is_forked()
        {
            // Large messages count once they have been received.
            let _ = self.driver.close();
            let line = format!("trunkline: {} sent: {}\n", self.driver.format_name(), self.stats());
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
}
