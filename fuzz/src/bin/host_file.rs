//! Host files, with the Slurm lists in them.
#![no_main]

#[allow(dead_code, reason = "the command is no library, and only its parser is needed")]
#[path = "../../../cli/src/launcher/hostfile/mod.rs"]
mod hostfile;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(file) = hostfile::HostFile::parse(text, "hosts") {
        assert!(file.entries.iter().all(|entry| entry.host < file.hosts.len()));
        assert!(file.hosts.iter().all(|host| !host.name.starts_with('-')));
    }
});
