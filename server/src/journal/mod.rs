//! The journal file, from which the next service restores the jobs that may resume.
//!
//! It need only survive the service, not the node, so each change is one append and no sync.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use prost::Message;
use trunkline_proto::grpc::journal_entry::Record;
use trunkline_proto::grpc::{JournalEntry, JournalKey};
use trunkline_proto::ids::{EndpointNumber, JobInstance, NodeId};

/// The file is compacted when it has grown by this, plus its size after the last compaction.
const COMPACTION_SLACK_BYTES: usize = 48 << 10;

/// The key of a record. Jobs sort first, as they are restored before their endpoints.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Job(JobInstance),
    Endpoint(JobInstance, EndpointNumber),
    NodeReport(JobInstance),
    Drain,
    IdleTrunk(NodeId),
}

pub(crate) struct Journal {
    path: PathBuf,
    node: NodeId,
    has_lost_records: bool,
    log: Mutex<LogFile>,
}

#[derive(Default)]
struct LogFile {
    /// Absent while nothing is live, or after an error.
    file: Option<File>,
    live_entries: HashMap<JournalKey, Vec<u8>>,
    rewritten_bytes: usize,
    appended_bytes: usize,
    write_error: Option<String>,
}

impl Journal {
    /// Takes over the file at `path`, and returns its records in the order of their keys.
    pub(crate) fn open(path: PathBuf, node: NodeId) -> io::Result<(Self, Vec<(Key, Record)>)> {
        let bytes = std::fs::read(&path).or_else(ignore_not_found)?;
        let has_lost_records = get_marker_path(&path, node).try_exists()?;
        let (mut remaining_bytes, mut entries) = (&bytes[..], HashMap::new());
        // SIGKILL can leave a truncated entry at the end.
        while let Ok(entry) = JournalEntry::decode_length_delimited(&mut remaining_bytes) {
            if let Some(key) = entry.key.filter(|key| key.writer == node.0) {
                entries.insert(key, entry);
            }
        }
        let (mut log, mut records) = (LogFile::default(), Vec::new());
        for (key, entry) in entries {
            let bytes = entry.encode_length_delimited_to_vec();
            let Some(record) = entry.record else { continue };
            log.live_entries.insert(key, bytes);
            let job = JobInstance(key.instance);
            records.push(match key.number {
                Some(number) => (Key::Endpoint(job, EndpointNumber(number)), record),
                None if key.is_node_report => (Key::NodeReport(job), record),
                None if key.is_drain => (Key::Drain, record),
                None => (key.remote_node.map(NodeId).map_or(Key::Job(job), Key::IdleTrunk), record),
            });
        }
        records.sort_by_key(|(key, _)| *key);
        Ok((Self { path, node, has_lost_records, log: Mutex::new(log) }, records))
    }

    pub(crate) fn put(&self, key: Key, record: Record) {
        self.write_entry(key, Some(record));
    }

    pub(crate) fn remove(&self, key: Key) {
        self.write_entry(key, None);
    }

    fn write_entry(&self, key: Key, record: Option<Record>) {
        let node = JournalKey { writer: self.node.0, ..JournalKey::default() };
        let key = match key {
            Key::Job(job) => JournalKey { instance: job.0, ..node },
            Key::Endpoint(job, number) => {
                JournalKey { instance: job.0, number: Some(number.0), ..node }
            }
            Key::NodeReport(job) => JournalKey { instance: job.0, is_node_report: true, ..node },
            Key::IdleTrunk(remote_node) => JournalKey { remote_node: Some(remote_node.0), ..node },
            Key::Drain => JournalKey { is_drain: true, ..node },
        };
        let is_removal = record.is_none();
        let bytes = JournalEntry { key: Some(key), record }.encode_length_delimited_to_vec();
        let mut log = self.log.lock();
        let is_unchanged = if is_removal {
            log.live_entries.remove(&key).is_none()
        } else {
            log.live_entries
                .insert(key, bytes.clone())
                .is_some_and(|previous_bytes| previous_bytes == bytes)
        };
        if is_unchanged {
            return;
        }
        let result = log.append(&bytes, &self.path);
        self.record_write_result(&mut log, result);
    }

    /// Rewrites the file if a write has failed, or if something has removed it.
    pub(crate) fn repair(&self) {
        let mut log = self.log.lock();
        let is_unlinked = |file: &File| file.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        if log.write_error.is_some() || log.file.as_ref().is_some_and(is_unlinked) {
            let result = log.rewrite_file(&self.path);
            self.record_write_result(&mut log, result);
        }
    }

    /// Why the file is out of date, if it is.
    pub(crate) fn get_write_error(&self) -> Option<String> {
        self.log.lock().write_error.clone()
    }

    /// Whether an earlier service ended with records unwritten. Endpoints that this one does not
    /// know may then be alive.
    pub(crate) fn has_lost_records(&self) -> bool {
        self.has_lost_records
    }

    fn record_write_result(&self, log: &mut LogFile, result: io::Result<()>) {
        let (path, marker) = (self.path.display(), get_marker_path(&self.path, self.node));
        match result {
            Err(error) => {
                let write_error = format!("cannot write {path}: {error}");
                if log.write_error.is_none() {
                    tracing::warn!(
                        "{write_error}; until a retry succeeds, jobs may not survive a restart"
                    );
                }
                log.write_error = Some(write_error);
                // An empty file can usually be made on a file system that is full.
                let _ = File::create(marker);
            }
            Ok(()) if log.write_error.take().is_some() => {
                tracing::info!("{path} is up to date again");
                if !self.has_lost_records {
                    let _ = std::fs::remove_file(marker);
                }
            }
            Ok(()) => {}
        }
    }
}

/// The file that exists while the journal lacks records. A reboot changes `node`, and so its name.
fn get_marker_path(journal: &Path, node: NodeId) -> PathBuf {
    journal.with_extension(format!("incomplete-{node}"))
}

impl LogFile {
    fn append(&mut self, bytes: &[u8], path: &Path) -> io::Result<()> {
        self.appended_bytes += bytes.len();
        let is_compact = self.appended_bytes <= self.rewritten_bytes + COMPACTION_SLACK_BYTES;
        match self.file.take().filter(|_| is_compact && !self.live_entries.is_empty()) {
            Some(mut file) => {
                file.write_all(bytes)?;
                self.file = Some(file);
                Ok(())
            }
            None => self.rewrite_file(path),
        }
    }

    fn rewrite_file(&mut self, path: &Path) -> io::Result<()> {
        self.file = None;
        if self.live_entries.is_empty() {
            return std::fs::remove_file(path).or_else(ignore_not_found);
        }
        let bytes = self.live_entries.values().map(Vec::as_slice).collect::<Vec<_>>().concat();
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(&bytes)?;
        (self.rewritten_bytes, self.appended_bytes) = (bytes.len(), 0);
        self.file = Some(file.persist(path)?);
        Ok(())
    }
}

fn ignore_not_found<T: Default>(error: io::Error) -> io::Result<T> {
    if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) }
}

#[cfg(test)]
mod tests;
