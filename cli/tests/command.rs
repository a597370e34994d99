//! The built command. Having a test here also makes `cargo test` build it for the other crates' tests.

use std::process::Command;

#[test]
fn version_option_prints_release_and_format_version() {
    let output = Command::new(env!("CARGO_BIN_EXE_trunkline")).arg("--version").output().unwrap();
    let expected = format!(
        "trunkline {} (format version {}, features {})\n",
        env!("CARGO_PKG_VERSION"),
        trunkline_proto::FORMAT_VERSION,
        trunkline_proto::features::Features::SUPPORTED
    );
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
}
