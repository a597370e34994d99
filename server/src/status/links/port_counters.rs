//! Reduces the kernel's counters of an adapter port or a network interface to [`LinkCounts`].

use std::collections::BTreeMap;

use super::history::LinkCounts;

/// Sent packets: Soft-RoCE's counter, and the one that InfiniBand defines. A port uses the first
/// that it has.
const PACKET_COUNTERS: [&str; 2] = ["sent_pkts", "port_xmit_packets"];
/// The events after which a queue pair sends packets again, in Soft-RoCE and then in mlx5.
const RETRANSMISSION_COUNTERS: [&str; 5] = [
    "completer_retry_err",
    "packet_seq_err",
    "implied_nak_seq_err",
    "local_ack_timeout_err",
    "roce_adp_retrans",
];
/// The errors of the physical link that InfiniBand defines, and discarded packets.
const ERROR_COUNTERS: [&str; 8] = [
    "symbol_error",
    "link_error_recovery",
    "link_downed",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_xmit_discards",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
];
/// The indexes of the receive and the transmit errors in a row of `/proc/net/dev`.
const INTERFACE_ERROR_COLUMNS: [usize; 2] = [2, 10];

/// `counters` are the files of a port's `counters` and `hw_counters` directories in sysfs.
pub(super) fn summarize_port_counters(counters: &BTreeMap<String, u64>) -> LinkCounts {
    let sum_counters = |names: &[&str]| {
        let values = names.iter().filter_map(|name| counters.get(*name));
        values.fold(0, |sum: u64, value| sum.saturating_add(*value))
    };
    LinkCounts {
        packets: PACKET_COUNTERS.iter().find_map(|name| counters.get(*name)).copied().unwrap_or(0),
        retransmissions: sum_counters(&RETRANSMISSION_COUNTERS),
        errors: sum_counters(&ERROR_COUNTERS),
        ..LinkCounts::default()
    }
}

/// The errors of `interface`, from the text of `/proc/net/dev`. Unlike sysfs, that file is always
/// of the reader's network namespace.
pub(super) fn parse_interface_errors(table: &str, interface: &str) -> LinkCounts {
    let row = table.lines().find_map(|line| line.trim().strip_prefix(interface)?.strip_prefix(':'));
    let values: Vec<_> = row.unwrap_or_default().split_whitespace().collect();
    let errors = INTERFACE_ERROR_COLUMNS.iter().filter_map(|index| values.get(*index));
    let errors = errors.filter_map(|value| value.parse::<u64>().ok()).sum();
    LinkCounts { errors, ..LinkCounts::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mlx5_counters_are_summed_by_meaning() {
        let counters = [
            ("port_xmit_packets", 1000),
            ("port_xmit_wait", 77),
            ("packet_seq_err", 3),
            ("local_ack_timeout_err", 4),
            ("symbol_error", 5),
            ("link_downed", 1),
        ];
        let counts =
            summarize_port_counters(&counters.map(|(name, count)| (name.into(), count)).into());
        assert_eq!((counts.packets, counts.retransmissions, counts.errors), (1000, 7, 6));
    }

    #[test]
    fn interface_errors_are_read_from_its_own_row() {
        let table = " eth10: 9 9 9 9 9 9 9 9 9 9 9 9\n  eth1: 100 10 2 50 0 0 0 0 200 20 3 60\n";
        assert_eq!(parse_interface_errors(table, "eth1").errors, 5);
        assert_eq!(parse_interface_errors(table, "eth2").errors, 0);
    }
}
