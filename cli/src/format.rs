//! Formats tables, sizes and durations for the terminal.

use comfy_table::{Table, presets};

const MAX_LISTED_ITEMS: usize = 8;

/// Aligned columns under `headings`. Control characters in cells are escaped, as users choose job
/// names.
pub fn format_table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(headings);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| escape_control_characters(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// `text` with each control character replaced by its escape sequence.
pub fn escape_control_characters(text: &str) -> String {
    let escape = |character: char| {
        if character.is_control() { character.escape_debug().to_string() } else { character.into() }
    };
    text.chars().map(escape).collect()
}

/// Each of `lines` after `prefix`, with its control characters escaped.
pub fn format_lines(prefix: &str, lines: impl IntoIterator<Item = String>) -> String {
    lines
        .into_iter()
        .map(|line| format!("{prefix}{}\n", escape_control_characters(&line)))
        .collect()
}

pub fn format_size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

pub fn format_limit(value: Option<u64>, format_value: fn(u64) -> String) -> String {
    value.map_or("unlimited".into(), format_value)
}

pub fn format_duration(seconds: u64) -> String {
    humantime::format_duration(std::time::Duration::from_secs(seconds)).to_string()
}

/// A short time, such as a round trip, or nothing.
pub fn format_seconds(seconds: Option<f64>) -> String {
    match seconds {
        None => String::new(),
        Some(seconds) if seconds < 1e-3 => format!("{:.0} us", seconds * 1e6),
        Some(seconds) => format!("{:.1} ms", seconds * 1e3),
    }
}

pub fn format_percentage(ratio: Option<f64>) -> String {
    ratio.map(|ratio| format!("{:.1}%", 100.0 * ratio)).unwrap_or_default()
}

/// The first `MAX_LISTED_ITEMS` of `items`, and the count of the others.
pub fn abbreviate_list(items: &[impl AsRef<str>]) -> String {
    let listed_items = Vec::from_iter(items.iter().take(MAX_LISTED_ITEMS).map(AsRef::as_ref));
    match items.len().saturating_sub(MAX_LISTED_ITEMS) {
        0 => listed_items.join(", "),
        omitted_count => format!("{} and {omitted_count} more", listed_items.join(", ")),
    }
}
