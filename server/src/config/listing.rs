//! Formats the settings: their current values, and a commented sample file.

use std::collections::BTreeMap;

use super::Config;
use super::settings::{SETTINGS, Setting};

impl Setting {
    fn format_line(&self, config: &Config) -> String {
        format!("{} = {}\n", self.key, (self.write)(config))
    }
}

/// Each section's `format_heading`, followed by each of its settings' `format_entry`.
pub(super) fn format_sections(
    format_heading: impl Fn(&Setting) -> String,
    format_entry: impl Fn(&Setting) -> String,
) -> String {
    let sections = SETTINGS
        .chunk_by(|left_setting, right_setting| left_setting.section == right_setting.section)
        .map(|section| {
            format_heading(&section[0]) + &section.iter().map(&format_entry).collect::<String>()
        });
    sections.collect::<Vec<_>>().join("\n")
}

impl Config {
    /// Every setting, as a file that reads back the same.
    pub fn to_toml(&self) -> String {
        format_sections(
            |first_setting| format!("# {}\n", first_setting.section),
            |setting| setting.format_line(self),
        )
    }

    /// Each setting's value, as a file has it.
    pub fn list_values(&self) -> BTreeMap<String, String> {
        let format_entry =
            |setting: &Setting| (setting.key.into(), (setting.write)(self).to_string());
        SETTINGS.iter().map(format_entry).collect()
    }

    /// A file that explains every setting and changes none.
    pub fn format_sample() -> String {
        let defaults = Self::default();
        let format_heading = |first_setting: &Setting| {
            let reload_note =
                if first_setting.is_reloadable { " (SIGHUP reloads these)" } else { "" };
            format!("### {}{reload_note}\n", first_setting.section)
        };
        format_sections(format_heading, |setting| {
            let help: String = setting.help.lines().map(|line| format!("#{line}\n")).collect();
            format!(
                "\n{help}# It must be {}.\n#{}",
                (setting.describe_allowed_values)(),
                setting.format_line(&defaults)
            )
        })
    }
}
