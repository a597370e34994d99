//! The process's mappings, from `/proc/thread-self/maps`.

use std::ops::Range;

use rustix::mm::MprotectFlags;

/// Files below `/dev` that are ordinary memory.
const MEMORY_PATHS: [&str; 3] = ["/dev/shm/", "/dev/zero", "/dev/hugepages"];
const IO_URING_PATH: &str = "anon_inode:[io_uring]";

pub struct MapEntry<'a> {
    pub addresses: Range<usize>,
    permissions: &'a str,
    inode: u64,
    path: &'a str,
}

impl<'a> MapEntry<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let parse_address = |text| usize::from_str_radix(text, 16).ok();
        Some(Self {
            addresses: parse_address(start)?..parse_address(end)?,
            permissions: fields.next()?,
            inode: fields.nth(2)?.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_start(),
        })
    }

    pub fn get_protection(&self) -> MprotectFlags {
        [('r', MprotectFlags::READ), ('w', MprotectFlags::WRITE), ('x', MprotectFlags::EXEC)]
            .into_iter()
            .filter_map(|(letter, flag)| self.permissions.contains(letter).then_some(flag))
            .collect()
    }
}

pub struct ProcessMaps(String);

impl ProcessMaps {
    pub fn read() -> Option<Self> {
        // `/proc/self/maps` is empty once the main thread has exited.
        let bytes = std::fs::read("/proc/thread-self/maps").ok()?;
        Some(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    fn iterate_entries(&self) -> impl Iterator<Item = MapEntry<'_>> {
        self.0.lines().filter_map(MapEntry::parse)
    }

    /// Whether the process uses a device that may have pinned heap pages, as `cudaHostRegister` and
    /// `ibv_reg_mr` do. The device would keep accessing the old pages after a conversion.
    pub fn has_device(&self) -> bool {
        self.iterate_entries().any(|MapEntry { path, .. }| {
            path == IO_URING_PATH
                || path.starts_with("/dev/")
                    && !MEMORY_PATHS.iter().any(|prefix| path.starts_with(prefix))
        })
    }

    /// Whether all of `addresses` is private, anonymous and writable, as `malloc` returned it.
    pub fn is_plain_memory(&self, addresses: &Range<usize>) -> bool {
        let mut next_address = addresses.start;
        for entry in self.iterate_entries() {
            if entry.addresses.contains(&next_address)
                && (entry.permissions, entry.inode) == ("rw-p", 0)
            {
                next_address = entry.addresses.end;
            }
        }
        next_address >= addresses.end
    }

    /// The mappings of the memfd with `inode`.
    pub fn iterate_memfd_entries(&self, inode: u64) -> impl Iterator<Item = MapEntry<'_>> {
        self.iterate_entries()
            .filter(move |entry| entry.inode == inode && entry.path.starts_with("/memfd:"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "1000-3000 rw-p 00000000 00:00 0          [heap]\n\
        3000-4000 rw-p 00000000 00:00 0 \n\
        4000-5000 r--p 00000000 00:00 0\n\
        5000-6000 rw-s 00200000 00:01 77         /memfd:trunkline-arena (deleted)\n\
        6000-7000 rw-s 00000000 00:1a 78         /dev/shm/sm segment\n";

    #[test]
    fn only_private_writable_anonymous_memory_is_plain() {
        let maps = ProcessMaps(TEXT.into());
        assert!(maps.is_plain_memory(&(0x2000..0x4000)));
        for addresses in [0..0x2000, 0x3000..0x5000, 0x5000..0x6000] {
            assert!(!maps.is_plain_memory(&addresses), "{addresses:x?}");
        }
        assert_eq!(maps.iterate_memfd_entries(77).count(), 1);
    }

    #[test]
    fn devices_are_detected() {
        assert!(!ProcessMaps(TEXT.into()).has_device());
        for path in ["/dev/nvidiactl", "/dev/infiniband/uverbs0", IO_URING_PATH] {
            let text = format!("{TEXT}8000-9000 rw-s 00000000 00:05 9    {path}\n");
            assert!(ProcessMaps(text).has_device(), "{path}");
        }
    }
}
