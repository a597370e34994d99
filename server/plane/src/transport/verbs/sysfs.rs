//! What the kernel's sysfs says about RDMA adapters and their network interfaces. Reading it
//! needs no libibverbs, and so also explains the adapters that libibverbs hides.

use std::fs;
use std::path::{Path, PathBuf};

pub struct Sysfs {
    /// The directory that has `sys` and `dev`.
    root: PathBuf,
}

impl Default for Sysfs {
    fn default() -> Self {
        Self { root: "/".into() }
    }
}

fn read_text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

fn list_names(directory: impl AsRef<Path>) -> Option<Vec<String>> {
    let entries = fs::read_dir(directory).ok()?.flatten();
    Some(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}

fn read_link_name(path: PathBuf) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_string_lossy().into_owned())
}

impl Sysfs {
    fn get_device_path(&self, device: &str, path: &str) -> PathBuf {
        self.root.join("sys/class/infiniband").join(device).join(path)
    }

    /// The adapters in the order of their PCI addresses, which is the same on equal nodes. `None`
    /// if the kernel's RDMA core is not loaded.
    pub fn list_devices(&self) -> Option<Vec<String>> {
        let mut names = list_names(self.get_device_path("", ""))?;
        names.sort_by_cached_key(|name| (self.read_pci_address(name), name.clone()));
        Some(names)
    }

    pub fn read_pci_address(&self, device: &str) -> Option<String> {
        read_link_name(self.get_device_path(device, "device"))
    }

    pub fn read_driver(&self, device: &str) -> Option<String> {
        read_link_name(self.get_device_path(device, "device/driver"))
    }

    pub fn read_numa_node(&self, device: &str) -> Option<u32> {
        read_text(self.get_device_path(device, "device/numa_node"))?.parse().ok()
    }

    /// A port's nominal speed, from a line such as `800 Gb/sec (4X XDR)`.
    pub fn read_megabits_per_second(&self, device: &str, port: u8) -> Option<u32> {
        let text = read_text(self.get_device_path(device, &format!("ports/{port}/rate")))?;
        Some((text.split(' ').next()?.parse::<f64>().ok()? * 1000.0) as u32)
    }

    /// The name of the network interface that has a RoCE GID.
    pub fn read_gid_interface(&self, device: &str, port: u8, index: u8) -> Option<String> {
        read_text(self.get_device_path(device, &format!("ports/{port}/gid_attrs/ndevs/{index}")))
    }

    /// The members of the bond that `interface` is, or that its VLAN lies on. Otherwise 1.
    pub fn count_bond_members(&self, interface: &str) -> u32 {
        let directory = self.root.join("sys/class/net").join(interface);
        let mut lower_names = list_names(&directory).unwrap_or_default();
        lower_names.retain(|name| name.starts_with("lower_"));
        match &lower_names[..] {
            [] => 1,
            [name] => self.count_bond_members(&name["lower_".len()..]),
            members => members.len() as u32,
        }
    }

    /// Why libibverbs does not list `device`, and what to do about it.
    pub fn explain_hidden_device(&self, device: &str) -> String {
        let class = self.root.join("sys/class/infiniband_verbs");
        let is_its_own =
            |name: &String| read_text(class.join(name).join("ibdev")).as_deref() == Some(device);
        match list_names(&class).unwrap_or_default().into_iter().find(is_its_own) {
            None => "it has no uverbs device; load the ib_uverbs module".into(),
            Some(name) if !self.root.join("dev/infiniband").join(&name).exists() => {
                format!("/dev/infiniband/{name} is missing; give the service that device")
            }
            Some(_) => format!(
                "libibverbs has no provider for {}; install ibverbs-providers or a newer rdma-core",
                self.read_driver(device).map_or("it".into(), |name| format!("its driver, {name}"))
            ),
        }
    }

    /// The kernel's counters of a port, by name.
    pub fn read_port_counters(&self, device: &str, port: u8) -> Vec<(String, u64)> {
        let mut counters = Vec::new();
        for group in ["counters", "hw_counters"] {
            let directory = self.get_device_path(device, &format!("ports/{port}/{group}"));
            let names = list_names(&directory).unwrap_or_default().into_iter();
            // This one is a setting: how long the driver caches the others.
            counters.extend(names.filter(|name| name != "lifespan").filter_map(|name| {
                let value = read_text(directory.join(&name))?.parse().ok()?;
                Some((name, value))
            }));
        }
        counters.sort();
        counters
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_file(sysfs: &Sysfs, path: &str, text: &str) {
        let path = sysfs.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[test]
    fn hidden_device_is_explained_by_what_is_missing() {
        let root = tempfile::tempdir().unwrap();
        let sysfs = Sysfs { root: root.path().into() };
        assert!(sysfs.explain_hidden_device("mlx5_0").contains("ib_uverbs"));
        write_file(&sysfs, "sys/class/infiniband_verbs/uverbs3/ibdev", "mlx5_0\n");
        assert!(sysfs.explain_hidden_device("mlx5_0").contains("/dev/infiniband/uverbs3 is"));
        write_file(&sysfs, "dev/infiniband/uverbs3", "");
        assert!(sysfs.explain_hidden_device("mlx5_0").contains("no provider"));
    }

    #[test]
    fn speeds_pci_order_and_bond_members_are_read() {
        let root = tempfile::tempdir().unwrap();
        let sysfs = Sysfs { root: root.path().into() };
        for (name, rate, address) in
            [("a", "800 Gb/sec (4X XDR)\n", "0000:ca:00.0"), ("b", "2.5 Gb/sec\n", "0000:17:00.0")]
        {
            write_file(&sysfs, &format!("sys/class/infiniband/{name}/ports/1/rate"), rate);
            std::os::unix::fs::symlink(address, sysfs.get_device_path(name, "device")).unwrap();
        }
        let speeds = ["a", "b"].map(|name| sysfs.read_megabits_per_second(name, 1));
        assert_eq!(speeds, [Some(800_000), Some(2500)]);
        assert_eq!(sysfs.list_devices().unwrap(), ["b", "a"]);
        for path in ["vlan/lower_bond0", "bond0/lower_eth0", "bond0/lower_eth1", "eth0/mtu"] {
            write_file(&sysfs, &format!("sys/class/net/{path}"), "");
        }
        assert_eq!(["vlan", "bond0", "eth0"].map(|name| sysfs.count_bond_members(name)), [2, 2, 1]);
    }
}
