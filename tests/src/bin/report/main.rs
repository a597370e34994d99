//! Presents the figures that the scripts of `tests/bench` have recorded.
//!
//! `report table FILE` prints Markdown tables that show whether each target is met, and `report
//! manual FILE` prints them without the Target and Result columns. `report sweep FILE` prints each
//! series and its anomalies. `report series FILE TITLE` prints one row's medians for gnuplot.

mod anomalies;
mod libraries;
mod results;
mod sets;
mod table;

use anyhow::{Context, bail};

use crate::table::Columns;

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let read = |path: &str| {
        let text = std::fs::read_to_string(path).map_err(anyhow::Error::from);
        text.and_then(|text| results::parse_rows(&text))
            .with_context(|| format!("cannot read {path}"))
    };
    let text = match arguments[..] {
        ["table", path] => {
            let rows = read(path)?;
            table::format_tables(&rows, Columns::All) + &sets::format_sets(&rows)
        }
        ["manual", path] => {
            let mut rows = read(path)?;
            let library_tables = libraries::format_library_tables(&rows);
            rows.retain(|row| libraries::split_title(row).is_none());
            library_tables
                + &table::format_tables(&rows, Columns::MeasurementsOnly)
                + &sets::format_sets(&rows)
        }
        ["sweep", path] => {
            let rows = read(path)?;
            rows.iter()
                .map(table::format_series)
                .chain([anomalies::format_anomalies(&rows)])
                .collect()
        }
        ["series", path, title] => {
            let row = read(path)?.into_iter().find(|row| row.title == title);
            table::format_plot_data(&row.with_context(|| format!("{path} has no row {title:?}"))?)
        }
        _ => bail!("usage: report table|manual|sweep FILE, or report series FILE TITLE"),
    };
    print!("{text}");
    Ok(())
}
