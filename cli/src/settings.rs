//! Loads the service's settings from a file and from `--set` options.

use std::path::Path;

use anyhow::Context;
use trunkline_server::Config;
use trunkline_server::config::SYSTEM_CONFIG;

/// Settings on the command line, which override the file's.
#[derive(clap::Args, Default)]
pub struct SettingOverrides {
    /// Change one setting; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl SettingOverrides {
    /// Loads `file`, or else `SYSTEM_CONFIG`, applies the overrides, and validates the result.
    pub fn load_config(&self, file: Option<&Path>) -> anyhow::Result<Config> {
        let system_path = Path::new(SYSTEM_CONFIG);
        // If stat fails, load the file anyway, so that the error is reported.
        let file = file.or(system_path.try_exists().unwrap_or(true).then_some(system_path));
        let mut config = file.map_or(Ok(Config::default()), Config::load)?;
        for assignment in &self.set {
            let (key, value) = assignment
                .split_once('=')
                .with_context(|| format!("--set takes KEY=VALUE, not {assignment:?}"))?;
            config.set(key.trim(), value.trim()).context("--set")?;
        }
        match file.filter(|_| self.set.is_empty()) {
            Some(file) => config.check().with_context(|| file.display().to_string())?,
            None => config.check()?,
        }
        Ok(config)
    }
}
