//! Finds the CPUs that are NUMA-local to the RDMA adapters.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// Those of `allowed_cpus` that are local to any of `devices`, by the kernel's table in `sysfs`.
///
/// Returns `None` if that excludes no CPU, if they are fewer than `engine_count`, or if the kernel
/// has no such table, as for a software adapter.
pub(super) fn find_local_cpus(
    sysfs: &Path,
    devices: &[&str],
    allowed_cpus: &BTreeSet<usize>,
    engine_count: usize,
) -> Option<Vec<usize>> {
    let mut local_cpus = BTreeSet::new();
    for device in devices {
        let list = fs::read_to_string(sysfs.join(device).join("device/local_cpulist")).ok()?;
        for range in list.trim().split(',') {
            let (first_cpu, last_cpu) = range.split_once('-').unwrap_or((range, range));
            let range = first_cpu.parse().ok()?..=last_cpu.parse().ok()?;
            local_cpus
                .extend(allowed_cpus.iter().copied().filter(|cpu: &usize| range.contains(cpu)));
        }
    }
    (engine_count..allowed_cpus.len())
        .contains(&local_cpus.len())
        .then(|| local_cpus.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_cpus_are_chosen_only_if_allowed_and_sufficient() {
        let sysfs = tempfile::tempdir().unwrap();
        for (name, list) in [("left", "0-1,4-5\n"), ("right", "2,3,6-7\n"), ("nowhere", "\n")] {
            let directory = sysfs.path().join(name).join("device");
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("local_cpulist"), list).unwrap();
        }
        let find_local_cpus =
            |devices: &[&str], allowed_cpus: std::ops::Range<usize>, engine_count| {
                find_local_cpus(sysfs.path(), devices, &allowed_cpus.collect(), engine_count)
            };
        assert_eq!(find_local_cpus(&["left"], 0..8, 1), Some(vec![0, 1, 4, 5]));
        assert_eq!(find_local_cpus(&["right"], 3..7, 2), Some(vec![3, 6]));
        assert_eq!(find_local_cpus(&["right"], 3..7, 3), None);
        assert_eq!(find_local_cpus(&["right"], 0..2, 1), None);
        for devices in [&["left", "right"][..], &["left", "software"], &["nowhere"], &[]] {
            assert_eq!(find_local_cpus(devices, 0..8, 1), None, "{devices:?}");
        }
    }
}
