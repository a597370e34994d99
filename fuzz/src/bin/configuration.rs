//! Configuration files and key files.
#![no_main]

use std::io::Write;

use trunkline_server::{ClusterKey, Config};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    if let Ok(config) = Config::load(file.path()) {
        std::fs::write(file.path(), config.to_toml()).unwrap();
        assert_eq!(Config::load(file.path()).ok(), Some(config));
    }
    if let Ok(key) = ClusterKey::parse(&String::from_utf8_lossy(bytes)) {
        assert_eq!(ClusterKey::parse(&key.to_text()).unwrap().to_text(), key.to_text());
    }
});
