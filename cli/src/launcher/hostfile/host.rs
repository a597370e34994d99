//! One host of a host file, and how its repeated attributes are merged.

use anyhow::ensure;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Host {
    /// A name or an address, without brackets.
    pub name: String,
    pub user: Option<String>,
    pub ssh_port: Option<u16>,
    /// The maximum number of ranks on this host.
    pub max_slots: Option<u32>,
}

impl Host {
    pub fn new(name: String) -> Self {
        Self { name, ..Self::default() }
    }
}

/// Stores an attribute that may be repeated. Fails if `value` conflicts with `current_value`.
pub fn merge_attribute<T: PartialEq + std::fmt::Display>(
    current_value: &mut Option<T>,
    value: Option<T>,
    attribute: &str,
) -> anyhow::Result<()> {
    let Some(value) = value else { return Ok(()) };
    if let Some(current_value) = current_value {
        ensure!(
            *current_value == value,
            "one host's {attribute} is given as both {current_value} and {value}; keep one"
        );
    }
    *current_value = Some(value);
    Ok(())
}
