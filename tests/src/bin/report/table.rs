//! Formats results as Markdown tables, and as columns for gnuplot.

use crate::results::{Candidate, Role, Row, Target};

/// Reaching this fraction of the machine's limit also meets a target.
const LIMIT_FRACTION: f64 = 0.85;
const HEADINGS: [&str; 7] =
    ["Trunkline", "Best peer", "Other peers", "Limit", "Ratio", "Target", "Result"];

/// Which of `HEADINGS` a table has.
#[derive(Clone, Copy)]
pub enum Columns {
    All,
    /// Without Target and Result, for the manual.
    MeasurementsOnly,
}

impl Columns {
    fn len(self) -> usize {
        match self {
            Self::All => HEADINGS.len(),
            Self::MeasurementsOnly => HEADINGS.len() - 2,
        }
    }
}

/// A table for each section, which is the part of a row's title before the colon.
pub fn format_tables(rows: &[Row], columns: Columns) -> String {
    let (mut text, mut current) = (String::new(), None);
    let column_count = 1 + columns.len();
    for row in rows.iter().filter(|row| !row.target.is_series()) {
        let (section, workload) = row.title.split_once(": ").unwrap_or(("Work", &row.title));
        if current.replace(section) != Some(section) {
            let headings = [section].into_iter().chain(HEADINGS).take(column_count);
            text += &format!("\n{}", format_line(headings.map(String::from)));
            text += &format!("|{}\n", "---|".repeat(column_count));
        }
        let cells = [workload.to_string()].into_iter().chain(build_target_cells(row));
        text += &format_line(cells.take(column_count));
    }
    text
}

fn build_target_cells(row: &Row) -> [String; 7] {
    let point = 0;
    let (trunkline, peer, limit) =
        (row.get_trunkline(), row.find_best(Role::Peer, point), row.find_best(Role::Limit, point));
    let is_best = |other: &Candidate| peer.is_some_and(|(best, _)| best.name == other.name);
    let list = |role, best| {
        let chosen = row
            .candidates
            .iter()
            .filter(|candidate| candidate.role == role && is_best(candidate) == best);
        let cells = chosen
            .map(|candidate| format!("{} ({})", format_outcome(candidate, point), candidate.name));
        cells.collect::<Vec<_>>().join(", ")
    };
    let (figure, ratio) = (trunkline.get_median(point), peer.map(|(_, ratio)| ratio));
    let unit = figure.map_or("", |(_, unit)| unit);
    let (target, is_met) = match row.target {
        Target::Ratio(minimum) => (format!("{minimum}x"), ratio.map(|ratio| ratio >= minimum)),
        Target::Excess(maximum) => {
            let excess = figure.zip(ratio).map(|((value, _), ratio)| value * (1.0 - ratio));
            (format!("at most {maximum} {unit} more"), excess.map(|excess| excess <= maximum))
        }
        Target::AtMost(maximum) => {
            (format!("at most {maximum} {unit}"), figure.map(|(value, _)| value <= maximum))
        }
        _ => (String::new(), None),
    };
    let result = match (is_met, limit.map(|(_, fraction)| fraction)) {
        _ if target.is_empty() => String::new(),
        _ if !trunkline.failures.is_empty() => "**missed**".into(),
        (Some(true), _) => "met".into(),
        (_, Some(fraction)) if fraction >= LIMIT_FRACTION => {
            format!("met: {fraction:.2} of the limit")
        }
        (None, _) => "unknown".into(),
        (_, Some(fraction)) => format!("**missed**: {fraction:.2} of the limit"),
        (_, None) => "**missed**".into(),
    };
    let (best, others) = (list(Role::Peer, true), list(Role::Peer, false));
    [
        format_outcome(trunkline, point),
        best,
        others,
        list(Role::Limit, false),
        format_ratio(ratio),
        target,
        result,
    ]
}

/// A line for each point, and a column for each candidate.
pub fn format_series(row: &Row) -> String {
    let names = row.candidates.iter().map(|candidate| candidate.name.clone());
    let mut text = format!(
        "\n{}",
        format_line([row.title.clone()].into_iter().chain(names).chain(["Ratio".into()]))
    );
    text += &format!("|{}\n", "---|".repeat(row.candidates.len() + 2));
    for point in row.collect_points() {
        let figures = row
            .candidates
            .iter()
            .map(|candidate| candidate.get_median(point).map(format_quantity).unwrap_or_default());
        let ratio = format_ratio(row.find_best(Role::Peer, point).map(|(_, ratio)| ratio));
        text += &format_line([point.to_string()].into_iter().chain(figures).chain([ratio]));
    }
    text
}

/// A series as tab-separated values, with every rate in GB/s.
pub fn format_plot_data(row: &Row) -> String {
    let peers: String =
        row.candidates[1..].iter().map(|candidate| format!("\t{}", candidate.name)).collect();
    let mut text = format!("point\tTrunkline{peers}\n");
    for point in row.collect_points() {
        let values = row.candidates.iter().map(|candidate| match candidate.get_median(point) {
            Some((value, "Mmsg/s")) => value * point as f64 / 1e3,
            Some((value, _)) => value,
            None => f64::NAN,
        });
        text +=
            &format!("{point}{}\n", values.map(|value| format!("\t{value}")).collect::<String>());
    }
    text
}

pub fn format_line(cells: impl Iterator<Item = String>) -> String {
    format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
}

pub fn format_outcome(candidate: &Candidate, point: u64) -> String {
    match (candidate.get_median(point).map(format_quantity), candidate.failures.first()) {
        (Some(figure), Some((_, reason))) => {
            format!("{figure}, but {} {reason}", candidate.failures.len())
        }
        (None, Some((_, reason))) => reason.clone(),
        (figure, None) => figure.unwrap_or_default(),
    }
}

fn format_quantity((value, unit): (f64, &str)) -> String {
    format!("{} {unit}", format_rounded_number(value))
}

pub fn format_ratio(ratio: Option<f64>) -> String {
    ratio.map(|ratio| format!("{}x", format_rounded_number(ratio))).unwrap_or_default()
}

/// To three digits, or to an integer.
pub fn format_rounded_number(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::parse_example;

    #[test]
    fn ratios_are_computed_per_round() {
        // The machine slowed down between the two runs of the second round.
        let rows = parse_example(&[
            "1,a: b,2x,ours,us,0,8,1,us",
            "1,a: b,2x,peer,sm,0,8,2,us",
            "1,a: b,2x,ours,us,1,8,1,us",
            "1,a: b,2x,peer,sm,1,8,8,us",
            "1,a: b,2x,ours,us,2,8,4,us",
            "1,a: b,2x,peer,sm,2,8,8,us",
            "1,a: b,2x,peer,slow,2,0,timed out",
        ]);
        assert_eq!(
            build_target_cells(&rows[0]),
            ["1 us", "8 us (sm)", "timed out (slow)", "", "2x", "2x", "met"]
        );
    }

    #[test]
    fn target_is_met_near_the_limit_and_missed_on_failure() {
        let result = |last| {
            let lines = ["1,a,2x,ours,us,0,9000,9,GB/s", "1,a,2x,peer,sm,0,9000,6,GB/s", last];
            build_target_cells(&parse_example(&lines)[0])[6].clone()
        };
        assert_eq!(result("1,a,2x,limit,copy,0,9000,10,GB/s"), "met: 0.90 of the limit");
        assert_eq!(result("1,a,2x,limit,copy,0,9000,18,GB/s"), "**missed**: 0.50 of the limit");
        assert_eq!(result("1,a,2x,ours,us,1,0,failed"), "**missed**");
    }

    #[test]
    fn excess_target_bounds_the_difference_from_the_peer() {
        let get_result = |line| {
            build_target_cells(&parse_example(&[line, "1,a,+4,peer,tcp,0,8,5,us"])[0])[6].clone()
        };
        assert_eq!(get_result("1,a,+4,ours,us,0,8,8,us"), "met");
        assert_eq!(get_result("1,a,+4,ours,us,0,8,10,us"), "**missed**");
    }

    #[test]
    fn manual_tables_omit_target_and_result() {
        let rows = parse_example(&["1,a: b,3x,ours,us,0,8,1,us", "1,a: b,3x,peer,sm,0,8,2,us"]);
        assert_eq!(
            format_tables(&rows, Columns::MeasurementsOnly),
            "\n| a | Trunkline | Best peer | Other peers | Limit | Ratio |\n\
             |---|---|---|---|---|---|\n\
             | b | 1 us | 2 us (sm) |  |  | 2x |\n"
        );
        let text = format_tables(&rows, Columns::All);
        assert!(text.contains("| Ratio | Target | Result |\n"), "{text}");
        assert!(text.ends_with("| 2x | 3x | **missed** |\n"), "{text}");
    }
}
