//! The log of what `trunkline env` has changed. It is kept in a variable of the same environment.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::{Assignments, read_variable};

const LOG_VARIABLE: &str = "TRUNKLINE_ENV_UNDO";

/// The changes, by variable name.
#[derive(Default, Serialize, Deserialize)]
pub struct UndoLog(BTreeMap<String, Change>);

#[derive(Serialize, Deserialize)]
struct Change {
    /// `None` if the variable was unset.
    old: Option<String>,
    new: String,
}

impl UndoLog {
    pub fn read() -> anyhow::Result<Self> {
        let Some(text) = read_variable(LOG_VARIABLE)? else { return Ok(Self::default()) };
        Self::parse(&text).with_context(|| format!("{LOG_VARIABLE} is malformed; unset it"))
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let log: Self = serde_json::from_str(text)?;
        // The shell evaluates the names unquoted.
        for name in log.0.keys() {
            let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
            ensure!(
                !name.is_empty() && name.bytes().all(is_valid),
                "{name:?} is not a valid variable name"
            );
        }
        Ok(log)
    }

    /// The value that `name` would have if `trunkline env` had never been evaluated.
    /// A value that the user has assigned since then counts as the user's own.
    pub fn read_user_value(&self, name: &str) -> anyhow::Result<Option<String>> {
        let current_value = read_variable(name)?;
        Ok(match self.0.get(name) {
            Some(change) if current_value.as_ref() == Some(&change.new) => change.old.clone(),
            _ => current_value,
        })
    }

    /// Returns the assignments that restore the user's values and remove the log.
    pub fn revert_changes(&self) -> anyhow::Result<Assignments> {
        let get_restored_value = |name: &String| Ok((name.clone(), self.read_user_value(name)?));
        self.0.keys().map(get_restored_value).chain([Ok((LOG_VARIABLE.to_owned(), None))]).collect()
    }

    /// Returns the assignments that revert the logged changes, and then set and log `values`.
    pub fn replace_changes(&self, values: Vec<(&str, String)>) -> anyhow::Result<Assignments> {
        let (mut assignments, mut log) = (self.revert_changes()?, Self::default());
        for (name, new) in values {
            assignments.insert(name.to_owned(), Some(new.clone()));
            log.0.insert(name.to_owned(), Change { old: self.read_user_value(name)?, new });
        }
        assignments.insert(LOG_VARIABLE.to_owned(), Some(serde_json::to_string(&log)?));
        Ok(assignments)
    }
}
