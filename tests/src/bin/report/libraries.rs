//! Formats the rows of unmodified MPI programs for the manual, with a column for each MPI library.

use crate::results::{Role, Row};
use crate::table::{format_line, format_outcome, format_ratio};

/// The parts of a title of the form `LIBRARY, SHAPE: WORKLOAD`, where `LIBRARY` names the baseline.
pub fn split_title(row: &Row) -> Option<[&str; 3]> {
    let library = row.candidates.get(1)?.name.as_str();
    let (shape, workload) =
        row.title.strip_prefix(library)?.strip_prefix(", ")?.split_once(": ")?;
    Some([library, shape, workload])
}

/// A table for each shape. It omits rows with other titles.
pub fn format_library_tables(rows: &[Row]) -> String {
    let rows: Vec<_> = rows.iter().filter_map(|row| Some((split_title(row)?, row))).collect();
    let mut text = String::new();
    for shape in collect_distinct(rows.iter().map(|([_, shape, _], _)| *shape)) {
        let titles = rows.iter().map(|(title, _)| title).filter(|title| title[1] == shape);
        let libraries = collect_distinct(titles.clone().map(|[library, ..]| *library));
        let heading = shape[..1].to_uppercase() + &shape[1..];
        let headings = libraries.iter().map(|library| library.to_string());
        text += &format!("\n{}", format_line([heading].into_iter().chain(headings)));
        text += &format!("|{}\n", "---|".repeat(1 + libraries.len()));
        for workload in collect_distinct(titles.map(|[.., workload]| *workload)) {
            let cells = libraries.iter().map(|&library| {
                let found = rows.iter().find(|(title, _)| *title == [library, shape, workload]);
                found.map(|(_, row)| format_cell(row)).unwrap_or_default()
            });
            text += &format_line([workload.to_string()].into_iter().chain(cells));
        }
    }
    text
}

fn format_cell(row: &Row) -> String {
    let ratio = format_ratio(row.find_best(Role::Peer, 0).map(|(_, ratio)| ratio));
    let [trunkline, baseline] = [0, 1].map(|index| format_outcome(&row.candidates[index], 0));
    format!("{ratio} ({trunkline}, {baseline})")
}

/// In the order of their first occurrence.
fn collect_distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut distinct = Vec::new();
    for name in names {
        if !distinct.contains(&name) {
            distinct.push(name);
        }
    }
    distinct
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::parse_rows;

    #[test]
    fn libraries_share_a_table_for_each_shape() {
        let lines = [
            "1;A, one host: b;1x;ours;provider;0;8;1;us",
            "1;A, one host: b;1x;peer;A;0;8;2;us",
            "2;B, one host: c;1x;ours;provider;0;8;1;s",
            "2;B, one host: c;1x;peer;B;0;8;3;s",
            "3;TCP: d;1x;ours;two_nodes;0;8;1;us",
            "3;TCP: d;1x;peer;B;0;8;1;us",
        ];
        assert_eq!(
            format_library_tables(&parse_rows(&lines.join("\n").replace(';', "\t")).unwrap()),
            "\n| One host | A | B |\n|---|---|---|\n\
             | b | 2x (1 us, 2 us) |  |\n\
             | c |  | 3x (1 s, 3 s) |\n"
        );
    }
}
