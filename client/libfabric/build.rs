fn main() {
    // libfabric unloads its providers at exit, when a progress thread may still be running.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
