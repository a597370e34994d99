//! The script behind `make demo`.

use trunkline_tests::{Host, find_program, run_command};

#[test]
fn demo_runs_three_jobs_on_one_trunk() {
    let host = Host::create_isolated_network();
    let mut demo = host.build_command(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/demo"));
    let output =
        run_command(demo.arg(find_program("trunkline").parent().unwrap())).expect_success();
    assert_eq!(output.matches("8 ranks checked").count(), 3, "{output}");
    assert!(output.contains("3 jobs shared one trunk"), "{output}");
}
