//! How a workload is timed, and how its figure is printed. The programs that measure the machine's
//! limits include this file, so it uses nothing of Trunkline's.

use std::fmt;
use std::time::Duration;

use anyhow::Context;

/// The byte that buffers are filled with, so that their pages are faulted in.
pub const FILL_BYTE: u8 = 0x3f;
const MAX_WINDOW: usize = 64;
const MAX_WINDOW_BYTES: usize = 256 << 20;
const BATCH_VARIABLE: &str = "BENCH_BATCH_SECONDS";
const DEFAULT_BATCH_DURATION: Duration = Duration::from_millis(100);

/// How many buffers of `bytes` a streaming workload cycles over.
pub fn get_window_size(bytes: usize) -> usize {
    (MAX_WINDOW_BYTES / bytes.max(1)).clamp(1, MAX_WINDOW)
}

/// The median seconds per step. `run_batch` runs the given number of steps, and returns their
/// duration in seconds.
pub fn measure_seconds_per_step(
    mut run_batch: impl FnMut(u64) -> anyhow::Result<f64>,
) -> anyhow::Result<f64> {
    let min_batch_seconds = read_batch_duration()?.as_secs_f64();
    run_batch(1)?;
    let mut step_count = 1;
    loop {
        let seconds = run_batch(step_count)?;
        if seconds >= min_batch_seconds {
            let batch_count =
                if step_count == 1 && seconds > 10.0 * min_batch_seconds { 3 } else { 9 };
            let mut times = (0..batch_count)
                .map(|_| run_batch(step_count))
                .collect::<anyhow::Result<Vec<_>>>()?;
            times.sort_by(f64::total_cmp);
            // A shorter median means that noise inflated the calibration batch.
            if times[batch_count / 2] >= min_batch_seconds / 2.0 {
                return Ok(times[batch_count / 2] / step_count as f64);
            }
        }
        step_count *= 2;
    }
}

fn read_batch_duration() -> anyhow::Result<Duration> {
    let Some(text) = std::env::var_os(BATCH_VARIABLE) else { return Ok(DEFAULT_BATCH_DURATION) };
    let time = text.to_str().and_then(|text| Duration::try_from_secs_f64(text.parse().ok()?).ok());
    time.filter(|time| !time.is_zero())
        .with_context(|| format!("{BATCH_VARIABLE} is {text:?}; set it to seconds, such as 0.01"))
}

/// A number and its unit, with which a workload's line ends.
pub struct Figure(f64, &'static str);

impl Figure {
    pub fn from_seconds(seconds: f64) -> Self {
        Self(seconds * 1e6, "us")
    }

    /// The rate of `pair_count` pairs that each transfer a window of `bytes`-sized messages in
    /// `seconds`.
    pub fn from_window_time(pair_count: usize, bytes: usize, seconds: f64) -> Self {
        let rate = (get_window_size(bytes) * pair_count) as f64 / seconds;
        if bytes <= 1024 {
            Self(rate / 1e6, "Mmsg/s")
        } else {
            Self(rate * bytes as f64 / 1e9, "GB/s")
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(value, unit) = self;
        write!(f, "{value:.*} {unit}", if *value < 0.1 { 5 } else { 3 })
    }
}
