//! Reads the guest kernel's RDMA state, to compare with the service's metrics, and changes its
//! network.

use std::process::Command;

use serde_json::Value;
use trunkline_tests::{procfs, run_command};

/// Runs `line`, split at spaces, and asserts that it succeeds.
#[track_caller]
pub fn run_command_line(line: &str) -> String {
    let mut arguments = line.split(' ');
    run_command(Command::new(arguments.next().unwrap()).args(arguments)).expect_success()
}

/// A shell command that runs on drop, to restore the network configuration after a test.
pub struct CleanupCommand(pub String);

impl Drop for CleanupCommand {
    fn drop(&mut self) {
        run_command(Command::new("sh").args(["-c", &self.0]));
    }
}

/// The `VmPin` of process `pid`, in bytes.
pub fn read_pinned_bytes(pid: u32) -> u64 {
    procfs::read_memory_bytes(pid, "status", "VmPin:")
}

pub fn read_port_counter(device: &str, name: &str) -> u64 {
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{name}");
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// The objects of one kind (`qp`, `srq` or `mr`) that user processes have, from `rdma res`.
pub fn list_resources(kind: &str) -> Vec<Value> {
    let objects: Vec<Value> =
        serde_json::from_str(&run_command_line(&format!("rdma -j res show {kind}"))).unwrap();
    // An object has no process id once the thread that made it has ended.
    objects.into_iter().filter(|object| object["comm"] != "ib_core").collect()
}

/// The numbers of the guest's queue pairs, after checking that each is RC and on an SRQ.
#[track_caller]
pub fn list_srq_queue_pairs() -> Vec<u64> {
    let parse_range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        first.parse::<u64>().unwrap()..=last.parse().unwrap()
    };
    let srqs = list_resources("srq");
    let lists = srqs.iter().filter_map(|srq| srq["lqpn"].as_array()).flatten();
    let srq_queue_pairs: Vec<_> =
        lists.flat_map(|numbers| parse_range(numbers.as_str().unwrap())).collect();
    let number = |queue_pair: &Value| {
        let number = queue_pair["lqpn"].as_u64().unwrap();
        assert!(
            queue_pair["type"] == "RC" && srq_queue_pairs.contains(&number),
            "{queue_pair} and {srqs:?}"
        );
        number
    };
    list_resources("qp").iter().map(number).collect()
}

/// The command prefix that applies `prlimit`'s `option`. It drops CAP_IPC_LOCK, which bypasses the
/// limit.
pub fn build_memlock_prefix(option: &str) -> [&str; 4] {
    ["prlimit", option, "setpriv", "--bounding-set=-ipc_lock"]
}

/// The CPU time of process `pid`, in hundredths of a second.
pub fn read_cpu_ticks(pid: u32) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.split(' ').skip(13).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
}

/// The bytes that the interfaces `eth{index}` have received.
pub fn sum_received_bytes(indexes: impl Iterator<Item = usize>) -> u64 {
    let paths = indexes.map(|index| format!("/sys/class/net/eth{index}/statistics/rx_bytes"));
    paths.map(|path| std::fs::read_to_string(path).unwrap().trim().parse::<u64>().unwrap()).sum()
}

/// Soft-RoCE devices besides `rxe0`, which are deleted when it is dropped.
pub struct ExtraRails(usize);

impl ExtraRails {
    /// Adds `rxe1`, `rxe2` and so on, on the interfaces `eth{index}`.
    pub fn add(interface_indexes: &[usize]) -> Self {
        for (number, index) in (1..).zip(interface_indexes) {
            run_command_line(&format!("rdma link add rxe{number} type rxe netdev eth{index}"));
        }
        Self(interface_indexes.len())
    }
}

impl Drop for ExtraRails {
    fn drop(&mut self) {
        for number in 1..=self.0 {
            run_command(Command::new("rdma").args(["link", "delete", &format!("rxe{number}")]));
        }
    }
}
