//! The trace of a run, which `SIMULATOR_TRACE=1` enables.

use std::sync::LazyLock;

pub(super) static IS_ENABLED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("SIMULATOR_TRACE").is_some());

/// Prints a line with the virtual time.
macro_rules! trace {
    ($($argument:tt)*) => {
        if *super::trace::IS_ENABLED {
            let time = trunkline::simulation::get_elapsed_time().as_secs_f64();
            println!("{time:.6} {}", format_args!($($argument)*));
        }
    };
}

pub(super) use trace;
