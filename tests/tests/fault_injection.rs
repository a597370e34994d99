//! A short run of the fault-injection test. It is a target of its own, so that no other test
//! competes with it for the CPUs and shifts the timing of its faults.

use std::process::Command;

use trunkline_tests::{Process, WAIT_TIMEOUT, find_program};

/// In seeds 6 and 20 a sender reuses memory that a lost receiver still pulls from. In 14 and 44 a
/// service restarts while a rank that has been sent messages is in its join. In 37 an MPI job loses
/// a node. After a change to how plans are generated, check that these cases are still covered.
const SEEDS: [&str; 2] = ["0..28", "36..48"];

#[test]
fn operations_return_correct_data_or_a_justified_error() {
    let mut command = Command::new(find_program("fault_injection"));
    let runner = Process::start(command.args(["run", "--parallel", "8"]).args(SEEDS));
    let output = runner.wait_with_timeout(10 * WAIT_TIMEOUT).expect_success();
    assert!(output.contains("40 seeds passed and 0 failed"), "{output}");
}
