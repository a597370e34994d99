//! Moves an engine off an endpoint's CPU while another CPU is idle.
//!
//! Two threads that hand a CPU to each other always seem to have warm caches there, so the
//! scheduler does not separate them.

use std::time::{Duration, Instant};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// The time between two checks. It doubles for as long as the CPU stays shared.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(1);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(256);

#[derive(Default)]
pub(super) struct CpuMigration {
    /// The time of the next check, and the interval that precedes it.
    schedule: Option<(Instant, Duration)>,
}

impl CpuMigration {
    /// Call it while this thread shares its CPU with an endpoint that is runnable. Returns whether
    /// it has moved to another CPU.
    pub(super) fn try_migrate(&mut self, now: Instant) -> bool {
        self.take_check(now) && move_to_idle_cpu().is_some()
    }

    fn take_check(&mut self, now: Instant) -> bool {
        let (is_due, interval) = match self.schedule {
            Some((due_time, _)) if now < due_time => return false,
            Some((due_time, interval)) if now < due_time + interval => {
                (true, MAX_CHECK_INTERVAL.min(2 * interval))
            }
            // Brief sharing is not worth a migration.
            _ => (false, MIN_CHECK_INTERVAL),
        };
        self.schedule = Some((now + interval, interval));
        is_due
    }
}

fn move_to_idle_cpu() -> Option<()> {
    let allowed_cpus = sched_getaffinity(None).ok().filter(|cpus| cpus.count() > 1)?;
    let load_average = std::fs::read_to_string("/proc/loadavg").ok()?;
    // Two of the runnable threads are on this CPU.
    (parse_runnable_count(&load_average)? <= allowed_cpus.count()).then_some(())?;
    let mut other_cpus = allowed_cpus;
    other_cpus.unset(sched_getcpu());
    sched_setaffinity(None, &other_cpus).and_then(|()| sched_setaffinity(None, &allowed_cpus)).ok()
}

/// The number of runnable threads in the text of `/proc/loadavg`.
fn parse_runnable_count(load_average: &str) -> Option<u32> {
    load_average.split([' ', '/']).nth(3)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checks_back_off_while_the_cpu_is_shared_and_restart_after_a_pause() {
        let (mut migration, start) = (CpuMigration::default(), Instant::now());
        let is_checked = |time: &u64| migration.take_check(start + Duration::from_millis(*time));
        let check_times: Vec<_> = (0..20).chain(1000..1004).filter(is_checked).collect();
        assert_eq!(check_times, [1, 3, 7, 15, 1001, 1003]);
    }

    #[test]
    fn runnable_count_is_the_fourth_field() {
        assert_eq!(parse_runnable_count("0.52 0.58 0.59 3/271 4321\n"), Some(3));
    }
}
