//! Finds a sweep's anomalies: failures, inversions, excess growth, and points where a peer is
//! faster.

use crate::results::{Role, Row, Target};
use crate::table::format_rounded_number;

/// A size is flagged if it takes this many times as long as the next larger, in every round.
const INVERSION_FACTOR: f64 = 1.25;
/// A cost is flagged if it grows this many times faster than the work, in every round.
const GROWTH_FACTOR: f64 = 1.5;
/// A peer wins below this ratio.
const TIE_RATIO: f64 = 0.95;

pub fn format_anomalies(rows: &[Row]) -> String {
    let section = |heading: &str, find: fn(&Row) -> Vec<String>| {
        let anomalies = rows
            .iter()
            .map(|row| (&row.title, find(row)))
            .filter(|(_, entries)| !entries.is_empty());
        let lines: String = anomalies
            .map(|(title, entries)| format!("- {title}: {}\n", entries.join("; ")))
            .collect();
        format!("\n## {heading}\n\n{}", if lines.is_empty() { "None.\n" } else { &lines })
    };
    section("Failures", find_failures)
        + &section("Sizes that take longer than the next larger", find_inversions)
        + &section("Costs that grow faster than the work", find_excess_growth)
        + &section("Points where a peer wins", find_losses)
}

fn find_failures(row: &Row) -> Vec<String> {
    let entries = row.candidates.iter().flat_map(|candidate| {
        candidate.failures.iter().map(move |failure| (&candidate.name, failure))
    });
    entries
        .map(|(name, (point, reason))| match point {
            0 => format!("{name} {reason}"),
            _ => format!("{name} {reason} at {point}"),
        })
        .collect()
}

/// Each point and the next, with the factor by which Trunkline's cost grew in each round.
fn compute_growth_factors(row: &Row) -> Vec<(u64, u64, Vec<f64>)> {
    let (points, trunkline) = (row.collect_points(), row.get_trunkline());
    let pairs = points.iter().zip(points.iter().skip(1));
    pairs.map(|(&from, &to)| (from, to, trunkline.compute_ratios(from, trunkline, to))).collect()
}

fn find_inversions(row: &Row) -> Vec<String> {
    let format_anomaly = |(from, to, factors): (u64, u64, Vec<f64>)| {
        let excess_factor = 1.0 / factors.into_iter().reduce(f64::max)?;
        (row.target == Target::Sizes && excess_factor > INVERSION_FACTOR).then(|| {
            format!("{from} takes {}x as long as {to}", format_rounded_number(excess_factor))
        })
    };
    compute_growth_factors(row).into_iter().filter_map(format_anomaly).collect()
}

fn find_excess_growth(row: &Row) -> Vec<String> {
    let power = match row.target {
        Target::Sizes => 1,
        Target::Power(power) => power,
        _ => return Vec::new(),
    };
    let format_anomaly = |(from, to, factors): (u64, u64, Vec<f64>)| {
        let work_ratio = (to as f64 / from.max(1) as f64).powi(power);
        let cost = factors.into_iter().reduce(f64::min)?;
        (cost > GROWTH_FACTOR * work_ratio).then(|| {
            format!(
                "{from} to {to} costs {}x for {}x the work",
                format_rounded_number(cost),
                format_rounded_number(work_ratio)
            )
        })
    };
    compute_growth_factors(row).into_iter().filter_map(format_anomaly).collect()
}

fn find_losses(row: &Row) -> Vec<String> {
    let format_anomaly = |point| {
        let (peer, ratio) =
            row.find_best(Role::Peer, point).filter(|(_, ratio)| *ratio < TIE_RATIO)?;
        Some(format!("{}x of {} at {point}", format_rounded_number(ratio), peer.name))
    };
    row.collect_points().into_iter().filter_map(format_anomaly).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::parse_example;

    #[test]
    fn anomalies_compare_across_units_and_must_hold_in_every_round() {
        let rows = parse_example(&[
            "1,a,sizes,ours,us,0,1000,0.5,Mmsg/s",
            "1,a,sizes,ours,us,0,2000,2,GB/s",
            "1,a,sizes,ours,us,0,4000,0.5,GB/s",
            "1,a,sizes,ours,us,0,8000,8,GB/s",
            "1,a,sizes,peer,sm,0,4000,1,GB/s",
            "1,a,sizes,ours,us,1,4000,0.5,GB/s",
            "1,a,sizes,ours,us,1,8000,1,GB/s",
        ]);
        assert_eq!(find_inversions(&rows[0]), ["1000 takes 2x as long as 2000"]);
        assert_eq!(find_excess_growth(&rows[0]), ["2000 to 4000 costs 8x for 2x the work"]);
        assert_eq!(find_losses(&rows[0]), ["0.500x of sm at 4000"]);
    }
}
