//! The tests that need real verbs. Both guests of the RDMA lab run this program, in step:
//!
//! ```text
//! tests/lab/run-tests target/debug/lab-tests [--profiles FIRST,SECOND] [PART-OF-A-NAME...]
//! ```
//!
//! `--profiles` replaces the emulation profile that each guest has by default. A measurement runs
//! only if it is named.
//!
//! With `TRUNKLINE_RANK` set, it runs as a rank of one of its own jobs.

mod adapters;
mod faults;
mod guest;
mod guest_node;
mod kernel;
mod memory;
mod one_guest;
mod operations;
mod rails;
mod rank;
mod recovery;
mod test_list;
mod traffic;
mod transport;
mod verbs_pair;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use guest::Guest;

fn main() -> ExitCode {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    if std::env::var_os("TRUNKLINE_RANK").is_some() {
        rank::run_rank(&arguments).unwrap();
        return ExitCode::SUCCESS;
    }
    let has_profiles = arguments.first().is_some_and(|flag| flag == "--profiles");
    let profiles = arguments.drain(..if has_profiles { 2 } else { 0 }).nth(1);
    let is_selected =
        |name: &str| arguments.is_empty() || arguments.iter().any(|a| name.contains(a));
    let mut single_guest_tests =
        [transport::TESTS, one_guest::TESTS, recovery::SINGLE_GUEST_TESTS].concat();
    let mut two_guest_tests = [
        traffic::TESTS,
        memory::TESTS,
        operations::TESTS,
        faults::TESTS,
        adapters::TESTS,
        rails::TESTS,
        recovery::TWO_GUEST_TESTS,
        if arguments.is_empty() { &[] } else { rails::MEASUREMENTS },
    ]
    .concat();
    let names = single_guest_tests.iter().map(|(name, _)| name);
    let names = Vec::from_iter(names.chain(two_guest_tests.iter().map(|(name, _)| name)));
    for argument in &arguments {
        let has_match = names.iter().any(|name| name.contains(argument));
        assert!(has_match, "no test name contains {argument:?}");
    }
    single_guest_tests.retain(|(name, _)| is_selected(name));
    two_guest_tests.retain(|(name, _)| is_selected(name));

    let mut failed_tests = Vec::new();
    for (name, test) in single_guest_tests {
        if Guest::new(name, None).try_claim_test() {
            failed_tests.extend(run_test(name, test));
        }
    }
    for (name, test) in two_guest_tests {
        failed_tests
            .extend(run_test(name, || Guest::new(name, profiles.as_deref()).run_in_lockstep(test)));
    }
    println!(
        "{}",
        if failed_tests.is_empty() {
            "all passed".into()
        } else {
            format!("FAILED: {failed_tests:?}")
        }
    );
    ExitCode::from(u8::from(!failed_tests.is_empty()))
}

/// Returns the test's name if it fails.
fn run_test(name: &str, test: impl FnOnce()) -> Option<&str> {
    let start = Instant::now();
    let has_failed = catch_unwind(AssertUnwindSafe(test)).is_err();
    println!("{name} ... {} ({:.1?})", if has_failed { "FAILED" } else { "ok" }, start.elapsed());
    has_failed.then_some(name)
}
