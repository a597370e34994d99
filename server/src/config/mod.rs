//! The service's settings, and reading them from a file or the command line.
//!
//! ```
//! let mut config = trunkline_server::Config::default();
//! config.set("memory_budget", "256 MiB")?;
//! assert_eq!(config.budget_bytes(), 256 << 20);
//! # Ok::<(), trunkline_server::config::ConfigError>(())
//! ```

mod kind;
mod listing;
mod settings;
mod sizes;
#[cfg(test)]
mod tests;
mod values;
mod weights;

use std::collections::BTreeMap;
use std::path::Path;

use toml::{Spanned, Value};

pub use self::kind::format_exact_size;
use self::settings::SETTINGS;
pub use self::settings::{Config, DEFAULT_PEER_PORT};
pub use self::values::{LogFormat, LogLevel, Transport};
pub use crate::transport::Interfaces;

/// The file that the node's own service reads.
pub const SYSTEM_CONFIG: &str = "/etc/trunkline/trunkline.toml";
const KEY_NAME: &str = "cluster.key";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Settings that cannot be used. The text says where, and what is allowed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl Config {
    /// The settings of a service whose files are all in `directory`, and that opens no port, unless
    /// `directory` has a `cluster.key`.
    pub fn private(directory: impl AsRef<Path>) -> Self {
        Self {
            socket: Some(directory.as_ref().join("trunkline.sock")),
            key_file: directory.as_ref().join(KEY_NAME),
            peer_listen: ([127, 0, 0, 1], 0).into(),
            metrics_listen: None,
            ..Self::default()
        }
    }

    /// Reads a file. The paths in it are relative to its directory.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let text = crate::text::read_text_file(path, MAX_FILE_BYTES)
            .map_err(|error| ConfigError(format!("cannot read {}: {error}", path.display())))?;
        let mut config = Self::parse(&text).map_err(|(offset, message)| {
            let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
            ConfigError(format!("{}:{line}: {message}", path.display()))
        })?;
        let directory = path.parent().unwrap_or(path);
        config.key_file = directory.join(&config.key_file);
        config.socket = config.socket.map(|socket| directory.join(socket));
        Ok(config)
    }

    /// Changes one setting. `value` is as in a file, but needs no quotes.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), ConfigError> {
        let value = value.parse().unwrap_or_else(|_| Value::from(value));
        self.assign_value(key, &value).map_err(ConfigError)
    }

    /// The error has the offset of the mistake in `text`.
    fn parse(text: &str) -> Result<Self, (usize, String)> {
        let table: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            (offset, describe_syntax_error(text, offset, error.message()))
        })?;
        let mut entries = Vec::from_iter(table);
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut config = Self { key_file: KEY_NAME.into(), ..Self::default() };
        for (key, value) in entries {
            config
                .assign_value(key.get_ref(), &value)
                .map_err(|message| (key.span().start, message))?;
        }
        Ok(config)
    }

    fn assign_value(&mut self, key: &str, value: &Value) -> Result<(), String> {
        let Some(setting) = SETTINGS.iter().find(|setting| setting.key == key) else {
            return Err(describe_unknown_key(key, value));
        };
        (setting.read)(self, value).map_err(|detail| {
            let detail = if detail.is_empty() { detail } else { format!(" ({detail})") };
            format!("{key} must be {}, not {value}{detail}", (setting.describe_allowed_values)())
        })
    }

    /// Takes from `new_config` the settings that can change under running jobs. Returns the other
    /// keys that differ, which wait for a restart.
    pub(crate) fn reload(&mut self, new_config: &Self) -> Vec<&'static str> {
        let mut deferred_keys = Vec::new();
        for setting in SETTINGS {
            let value = (setting.write)(new_config);
            if setting.is_reloadable {
                (setting.read)(self, &value).expect("a setting reads what it wrote");
            } else if value != (setting.write)(self) {
                deferred_keys.push(setting.key);
            }
        }
        deferred_keys
    }
}

fn describe_unknown_key(key: &str, value: &Value) -> String {
    let lowercase_key = key.to_lowercase();
    let get_similarity = |known: &str| strsim::sorensen_dice(&lowercase_key, known);
    let keys = SETTINGS.iter().map(|setting| setting.key);
    match keys.max_by(|left_key, right_key| {
        get_similarity(left_key).total_cmp(&get_similarity(right_key))
    }) {
        Some(closest_key)
            if get_similarity(closest_key) > 0.7
                || !value.is_table() && get_similarity(closest_key) > 0.3 =>
        {
            format!("there is no setting {key:?}; did you mean {closest_key}?")
        }
        _ if value.is_table() => format!("settings are in no section; remove [{key}]"),
        _ => format!("there is no setting {key:?}; `trunkline config` lists them all"),
    }
}

/// TOML's own messages name no key, and the usual mistake is a size or a word without quotes.
fn describe_syntax_error(text: &str, offset: usize, message: &str) -> String {
    let start = text
        .get(..offset)
        .and_then(|preceding_text| preceding_text.rfind('\n'))
        .map_or(0, |index| index + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let Some((key, value_text)) = line.split_once('=') else {
        return format!("{message}; each line must be `key = value`");
    };
    let (key, value) = (key.trim(), value_text.split('#').next().unwrap_or_default().trim());
    let is_unquoted = !value.is_empty() && !value.starts_with(['"', '\'', '[', '{']);
    if !is_unquoted || value.parse::<Value>().is_ok() {
        return format!("{}: {message}", key.escape_debug());
    }
    let value = Value::from(value);
    let message = Config::default().assign_value(key, &value).err();
    message.unwrap_or_else(|| format!("the value needs quotes: {key} = {value}"))
}
