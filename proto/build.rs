//! Generates the gRPC code, without `protoc`.

#[cfg(loom)]
fn main() {}

#[cfg(not(loom))]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    use prost::Message;

    println!("cargo::rerun-if-changed=trunkline");
    let files =
        ["node", "peer", "journal", "handoff"].map(|name| format!("trunkline/v1/{name}.proto"));
    let descriptors = protox::compile(files, ["."])?;
    let output_directory = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(output_directory.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .btree_map(".")
        .type_attribute(".", "#[cfg_attr(feature = \"serde\", derive(serde::Serialize))]")
        .compile_fds(descriptors)?;
    Ok(())
}
