//! Reads a running process's memory use and descriptors from `/proc`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// The value of `field` in `/proc/PID/FILE` in bytes, such as `"VmPin:"` of `"status"`.
#[track_caller]
pub fn read_memory_bytes(pid: u32, file: &str, field: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).expect("the process runs");
    let kibibytes =
        text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    let Some(kibibytes) = kibibytes else { panic!("{file} has no {field}") };
    kibibytes.parse::<u64>().expect("a number") << 10
}

/// The `/proc` path of each descriptor that the process has open.
#[track_caller]
pub fn list_descriptors(pid: u32) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).expect("the process runs");
    entries.flatten().map(|entry| entry.path()).collect()
}

/// The `/proc` paths of the process's memfds whose names contain `name`.
#[track_caller]
fn list_memfds(pid: u32, name: &str) -> Vec<PathBuf> {
    let has_name = |path: &PathBuf| {
        path.read_link().is_ok_and(|target| target.to_string_lossy().contains(name))
    };
    list_descriptors(pid).into_iter().filter(has_name).collect()
}

/// The `/proc` path of the first of those.
#[track_caller]
pub fn find_memfd(pid: u32, name: &str) -> PathBuf {
    list_memfds(pid, name).into_iter().next().expect("the process holds such a memfd")
}

/// The allocated size of the segments and areas that the process holds, whether mapped or not.
#[track_caller]
pub fn get_shared_bytes(pid: u32) -> u64 {
    let files =
        list_memfds(pid, "memfd:trunkline-").into_iter().filter_map(|path| path.metadata().ok());
    files.map(|metadata| metadata.blocks() * 512).sum()
}
