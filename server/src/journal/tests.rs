use trunkline_proto::grpc::EndpointRecord;

use super::*;

fn build_entry(number: u32) -> (Key, Record) {
    let record = EndpointRecord { slot: number, ..Default::default() };
    (Key::Endpoint(JobInstance(1), EndpointNumber(number)), Record::Endpoint(record))
}

#[test]
fn live_records_survive_compaction_and_a_truncated_entry() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("journal");
    let (journal, _) = Journal::open(path.clone(), NodeId(1)).unwrap();
    for number in 0..10_000 {
        let (key, record) = build_entry(number);
        journal.put(key, record);
        if number != 0 && number != 9_999 {
            journal.remove(key);
        }
    }
    assert!(path.metadata().unwrap().len() < 64 << 10);
    File::options().append(true).open(&path).unwrap().write_all(&[40, 1, 2]).unwrap();
    assert!(Journal::open(path.clone(), NodeId(2)).unwrap().1.is_empty());
    let (journal, records) = Journal::open(path.clone(), NodeId(1)).unwrap();
    assert_eq!(records, [build_entry(0), build_entry(9_999)]);
    records.iter().for_each(|(key, _)| journal.remove(*key));
    assert!(!path.exists());
}

#[test]
fn file_size_is_bounded_when_a_large_record_changes_often() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("journal");
    let (journal, _) = Journal::open(path.clone(), NodeId(1)).unwrap();
    for region_bytes in 0..500 {
        let names = vec!["n".repeat(100_000)];
        let record = EndpointRecord { names, region_bytes, ..Default::default() };
        journal.put(build_entry(0).0, Record::Endpoint(record));
        assert!(path.metadata().unwrap().len() < 300_000);
    }
}

#[test]
fn repair_recreates_a_removed_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("journal");
    let ((journal, _), (key, record)) =
        (Journal::open(path.clone(), NodeId(1)).unwrap(), build_entry(0));
    journal.put(key, record);
    std::fs::remove_file(&path).unwrap();
    journal.repair();
    assert_eq!(Journal::open(path, NodeId(1)).unwrap().1, [build_entry(0)]);
}
