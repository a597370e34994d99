//! Host files as Open MPI, MPICH, PBS and Slurm's tools write them.

mod comments;
mod host;
mod line;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use trunkline_proto::limits::{MAX_NODES, MAX_RANKS};

use comments::CommentFilter;
pub use host::Host;
use host::merge_attribute;
use line::HostSpec;

const MAX_FILE_BYTES: u64 = 64 << 20;

/// Slots for consecutive ranks on one of [`HostFile::hosts`].
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub host: usize,
    pub slots: u32,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct HostFile {
    /// Each host once.
    pub hosts: Vec<Host>,
    /// In the file's order. Their slots add up to between 1 and `MAX_RANKS`.
    pub entries: Vec<Entry>,
}

impl HostFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let (origin, mut bytes) = (path.display().to_string(), Vec::new());
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the host file {origin}"))?;
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "{origin}: the host file exceeds the limit of {MAX_FILE_BYTES} bytes"
        );
        Self::parse(&String::from_utf8_lossy(&bytes), &origin)
    }

    /// `origin` names the text in errors.
    pub fn parse(text: &str, origin: &str) -> anyhow::Result<Self> {
        ensure!(!text.contains('\0'), "{origin}:1: this is not plain text; save it as UTF-8");
        let mut builder = HostFileBuilder::default();
        let lines = text.lines().flat_map(|line| line.split('\r'));
        let mut comments = CommentFilter::default();
        for (line_number, text) in (1..).zip(lines) {
            line::parse_line(&comments.remove_comments(text, line_number), |spec| {
                builder.add(spec)
            })
            .with_context(|| format!("{origin}:{line_number}"))?;
        }
        if let Some(line_number) = comments.get_open_line_number() {
            bail!("{origin}:{line_number}: the comment that starts with /* has no */");
        }
        let HostFileBuilder { mut file, excluded_hosts, .. } = builder;
        file.entries.retain(|entry| entry.slots > 0 && !excluded_hosts.contains(&entry.host));
        ensure!(!file.entries.is_empty(), "{origin} names no host with a slot");
        Ok(file)
    }

    /// Gives each host that has slots one block of `slots`, in the order of their first entries.
    pub fn set_slot_count(&mut self, slots: u32) -> anyhow::Result<()> {
        let mut seen_hosts = HashSet::new();
        self.entries.retain(|entry| seen_hosts.insert(entry.host));
        self.entries.iter_mut().for_each(|entry| entry.slots = slots);
        let rank_count = u64::from(slots) * self.entries.len() as u64;
        ensure!(
            rank_count <= MAX_RANKS.into(),
            "a job has at most {MAX_RANKS} ranks, not {rank_count}"
        );
        Ok(())
    }
}

#[derive(Default)]
struct HostFileBuilder {
    file: HostFile,
    /// By lowercase name: each host's index in `file.hosts`, and its slot count so far.
    hosts_by_name: HashMap<String, (usize, u32)>,
    excluded_hosts: HashSet<usize>,
    spec_count: u32,
    slots: u32,
}

impl HostFileBuilder {
    fn add(
        &mut self,
        HostSpec { host: parsed, slots, is_excluded }: HostSpec,
    ) -> anyhow::Result<()> {
        let hosts = &mut self.file.hosts;
        let (index, host_slots) =
            self.hosts_by_name.entry(parsed.name.to_ascii_lowercase()).or_insert_with(|| {
                hosts.push(Host::new(parsed.name.clone()));
                (hosts.len() - 1, 0)
            });
        ensure!(
            hosts.len() <= MAX_NODES as usize,
            "a job has at most {MAX_NODES} nodes, not {}",
            hosts.len()
        );
        self.spec_count += 1;
        self.slots = self.slots.saturating_add(slots);
        let rank_count = self.slots.max(self.spec_count);
        ensure!(rank_count <= MAX_RANKS, "a job has at most {MAX_RANKS} ranks, not {rank_count}");
        if is_excluded {
            self.excluded_hosts.insert(*index);
            return Ok(());
        }
        let host = &mut hosts[*index];
        merge_attribute(&mut host.user, parsed.user, "user")?;
        merge_attribute(&mut host.ssh_port, parsed.ssh_port, "port")?;
        merge_attribute(&mut host.max_slots, parsed.max_slots, "max_slots")?;
        *host_slots += slots;
        if let Some(maximum) = host.max_slots {
            let name = &host.name;
            ensure!(
                *host_slots <= maximum,
                "{name} has {host_slots} slots, but max_slots={maximum}"
            );
        }
        self.file.entries.push(Entry { host: *index, slots });
        Ok(())
    }
}
