//! Summarizes the rows of a section that share one target: a geometric mean and a worst case.

use crate::results::{Role, Row, Target};
use crate::table::{format_line, format_ratio};

/// For each section of such rows: a table of their ratios by point, and a line with the result.
pub fn format_sets(rows: &[Row]) -> String {
    let rows: Vec<_> = rows.iter().filter(|row| matches!(row.target, Target::Set { .. })).collect();
    rows.chunk_by(|a, b| split_title(a).0 == split_title(b).0).map(format_set).collect()
}

fn split_title(row: &Row) -> (&str, &str) {
    row.title.split_once(": ").unwrap_or(("Work", &row.title))
}

fn get_ratio(row: &Row, point: u64) -> Option<f64> {
    row.find_best(Role::Peer, point).map(|(_, ratio)| ratio)
}

fn format_set(rows: &[&Row]) -> String {
    let mut points: Vec<_> = rows.iter().flat_map(|row| row.collect_points()).collect();
    points.sort_unstable();
    points.dedup();
    let headings = points.iter().map(|point| format!("{point} B"));
    let mut text =
        format!("\n{}", format_line([split_title(rows[0]).0.into()].into_iter().chain(headings)));
    text += &format!("|{}\n", "---|".repeat(points.len() + 1));
    let mut ratios = Vec::new();
    for row in rows {
        let cells = points.iter().map(|&point| format_ratio(get_ratio(row, point)));
        text += &format_line([split_title(row).1.into()].into_iter().chain(cells));
        ratios.extend(points.iter().filter_map(|&point| get_ratio(row, point)));
    }
    let (Target::Set { mean: mean_target, worst: worst_target }, Some(worst)) =
        (rows[0].target, ratios.iter().copied().reduce(f64::min))
    else {
        return text;
    };
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let has_failed = rows.iter().any(|row| !row.get_trunkline().failures.is_empty());
    let describe = |ratio: f64, target: f64| {
        let result = if ratio >= target && !has_failed { "met" } else { "**missed**" };
        format!("{} (target {target}x: {result})", format_ratio(Some(ratio)))
    };
    let (mean, worst) = (describe(mean, mean_target), describe(worst, worst_target));
    format!("{text}\nGeometric mean of {} ratios: {mean}. Worst: {worst}.\n", ratios.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::parse_example;

    #[test]
    fn mean_and_worst_case_cover_all_rows_and_points() {
        let rows = parse_example(&[
            "1,s: a,2x/0.95x,ours,us,0,8,1,us",
            "1,s: a,2x/0.95x,peer,sm,0,8,9,us",
            "1,s: a,2x/0.95x,ours,us,0,64,1,us",
            "1,s: a,2x/0.95x,peer,sm,0,64,4,us",
            "2,s: b,2x/0.95x,ours,us,0,8,2,us",
            "2,s: b,2x/0.95x,peer,sm,0,8,1,us",
        ]);
        assert_eq!(
            format_sets(&rows),
            "\n| s | 8 B | 64 B |\n|---|---|---|\n| a | 9x | 4x |\n| b | 0.500x |  |\n\n\
             Geometric mean of 3 ratios: 2.62x (target 2x: met). \
             Worst: 0.500x (target 0.95x: **missed**).\n"
        );
    }
}
