//! The report of `trunkline check --rdma`, which is plain text.

use super::results::{NodeResults, RailResult};
use crate::format::{escape_control_characters, format_size, format_table};

const DEVICE_COLUMNS: [&str; 7] =
    ["NODE", "ADAPTER", "MODEL", "FIRMWARE", "NUMA", "INLINE", "LIMITS"];
/// A rail is slow below this fraction of its nominal speed.
const MIN_SPEED_FRACTION: f64 = 0.5;

pub struct Report {
    pub text: String,
    pub failure_count: usize,
    pub slow_count: usize,
}

fn get_speed_fraction(rail: &RailResult) -> Option<f64> {
    let nominal_speed = rail.nominal_megabits_per_second as f64 * 125e3;
    rail.result.as_ref().ok().map(|measurement| measurement.bytes_per_second / nominal_speed)
}

fn is_slow(rail: &RailResult) -> bool {
    get_speed_fraction(rail).is_some_and(|fraction| fraction < MIN_SPEED_FRACTION)
}

fn format_rail(rail: &RailResult) -> [String; 6] {
    let (Ok(measurement), Some(fraction)) = (&rail.result, get_speed_fraction(rail)) else {
        return [&rail.name, "-", "-", "-", "-", "FAILED"].map(String::from);
    };
    [
        rail.name.clone(),
        format!("{:.1} us", measurement.latency_microseconds),
        format!("{}/s", format_size(measurement.bytes_per_second as u64)),
        format!("{} Gbit/s", rail.nominal_megabits_per_second as f64 / 1000.0),
        format!("{:.0}%", 100.0 * fraction),
        if is_slow(rail) { "SLOW" } else { "ok" }.into(),
    ]
}

pub fn build_report(nodes: &[NodeResults]) -> Report {
    let summaries = nodes.iter().map(|node| format!("{}: {}\n", node.host, node.summary));
    let devices = nodes.iter().flat_map(|node| {
        let columns = node.devices.iter().map(|columns| [&node.host].into_iter().chain(columns));
        columns
            .map(|mut columns| std::array::from_fn(|_| columns.next().cloned().unwrap_or_default()))
    });
    let ports = nodes.iter().flat_map(|node| {
        node.ports.iter().map(|(name, state)| [&node.host, name, state].map(String::clone))
    });
    let rails = || nodes.iter().flat_map(|node| &node.rails);
    let rail_columns = ["RAIL", "LATENCY", "BANDWIDTH", "NOMINAL", "REACHED", "RESULT"];
    let mut sections = vec![
        summaries.collect(),
        format_table(DEVICE_COLUMNS, devices),
        format_table(["NODE", "PORT", "STATE"], ports),
        format_table(rail_columns, rails().map(format_rail)),
    ];
    let failures = rails().filter_map(|rail| {
        let lines = rail.result.as_ref().err()?.lines().map(escape_control_characters);
        Some(format!("error: {}: {}\n", rail.name, Vec::from_iter(lines).join("\n  ")))
    });
    let (failure_count, slow_count) =
        (failures.clone().count(), rails().filter(|it| is_slow(it)).count());
    sections.extend(failures);
    sections.push(format!(
        "Nodes: {}. Tests: {}. Failed: {failure_count}. Below half of their nominal speed: {slow_count}.\n",
        nodes.len(),
        rails().count()
    ));
    Report { text: sections.join("\n"), failure_count, slow_count }
}
