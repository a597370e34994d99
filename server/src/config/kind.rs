//! The kinds of value that a setting can take: how each is read, described and written back.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use toml::Value;

/// Reads and writes the values of one setting.
pub(super) trait ValueKind<T> {
    /// The values that it takes, worded to follow "must be".
    fn describe_allowed_values(&self) -> String;
    /// Reads a value. The error is whatever there is to add to
    /// [`describe_allowed_values`](Self::describe_allowed_values).
    fn read(&self, value: &Value) -> Result<T, String>;
    /// A value that [`read`](Self::read) turns back into `value`.
    fn write(&self, value: &T) -> Value;
}

/// A single value's text, so that quoting a number changes nothing.
fn get_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into())
}

fn check_range<T: PartialOrd>(range: &RangeInclusive<T>, value: Option<T>) -> Result<T, String> {
    value.filter(|value| range.contains(value)).ok_or_else(String::new)
}

/// An integer, which may be written in hexadecimal.
pub(super) struct Integer(pub RangeInclusive<u32>);

impl<T: TryFrom<u32> + TryInto<i64> + Copy> ValueKind<T> for Integer {
    fn describe_allowed_values(&self) -> String {
        format!("an integer from {} to {}", self.0.start(), self.0.end())
    }

    fn read(&self, value: &Value) -> Result<T, String> {
        let number = get_text(value).parse::<Value>().ok().and_then(|value| value.as_integer());
        let number = check_range(&self.0, number.and_then(|number| number.try_into().ok()))?;
        number.try_into().map_err(|_| String::new())
    }

    fn write(&self, value: &T) -> Value {
        Value::Integer((*value).try_into().unwrap_or(i64::MAX))
    }
}

/// A number of bytes, with a unit or without.
pub(super) struct Size(pub RangeInclusive<u64>);

/// `bytes` in the largest binary unit that divides it.
pub fn format_exact_size(bytes: u64) -> String {
    let unit_exponent = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(4) };
    format!(
        "{} {}",
        bytes >> (10 * unit_exponent),
        ["B", "KiB", "MiB", "GiB", "TiB"][unit_exponent as usize]
    )
}

impl ValueKind<u64> for Size {
    fn describe_allowed_values(&self) -> String {
        format!(
            "a size from {} to {}",
            format_exact_size(*self.0.start()),
            format_exact_size(*self.0.end())
        )
    }

    fn read(&self, value: &Value) -> Result<u64, String> {
        check_range(
            &self.0,
            get_text(value).parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64()),
        )
    }

    fn write(&self, value: &u64) -> Value {
        format_exact_size(*value).into()
    }
}

/// A length of time, with its unit.
pub(super) struct TimeSpan(pub RangeInclusive<Duration>);

impl ValueKind<Duration> for TimeSpan {
    fn describe_allowed_values(&self) -> String {
        let [from, to] = [self.0.start(), self.0.end()].map(|end| humantime::format_duration(*end));
        format!("a time with its unit, from {from} to {to}")
    }

    fn read(&self, value: &Value) -> Result<Duration, String> {
        check_range(&self.0, humantime::parse_duration(&get_text(value)).ok())
    }

    fn write(&self, value: &Duration) -> Value {
        humantime::format_duration(*value).to_string().into()
    }
}

/// Those values of another kind that are powers of two.
pub(super) struct PowerOfTwo<K>(pub K);

impl<T: Into<u64> + Copy, K: ValueKind<T>> ValueKind<T> for PowerOfTwo<K> {
    fn describe_allowed_values(&self) -> String {
        format!("{} that is a power of two", self.0.describe_allowed_values())
    }

    fn read(&self, value: &Value) -> Result<T, String> {
        let value = self.0.read(value)?;
        match value.into() {
            number if number.is_power_of_two() => Ok(value),
            number => Err(format!("it equals {number}")),
        }
    }

    fn write(&self, value: &T) -> Value {
        self.0.write(value)
    }
}

/// On or off. Open MPI's users write 1 and 0.
pub(super) struct Boolean;

impl ValueKind<bool> for Boolean {
    fn describe_allowed_values(&self) -> String {
        "true or false".into()
    }

    fn read(&self, value: &Value) -> Result<bool, String> {
        match get_text(value).to_lowercase().as_str() {
            "true" | "on" | "yes" | "1" => Ok(true),
            "false" | "off" | "no" | "0" => Ok(false),
            _ => Err(String::new()),
        }
    }

    fn write(&self, value: &bool) -> Value {
        (*value).into()
    }
}

/// A file's path.
pub(super) struct FilePath;

impl ValueKind<PathBuf> for FilePath {
    fn describe_allowed_values(&self) -> String {
        "a path".into()
    }

    fn read(&self, value: &Value) -> Result<PathBuf, String> {
        value.as_str().filter(|path| !path.is_empty()).map(PathBuf::from).ok_or_else(String::new)
    }

    fn write(&self, value: &PathBuf) -> Value {
        value.display().to_string().into()
    }
}

/// A type that parses itself, and the description of what it takes.
pub(super) struct FromStrKind(pub &'static str);

impl<T: FromStr<Err: Display> + Display> ValueKind<T> for FromStrKind {
    fn describe_allowed_values(&self) -> String {
        self.0.into()
    }

    fn read(&self, value: &Value) -> Result<T, String> {
        let text = value.as_str().ok_or_else(String::new)?;
        text.trim().parse().map_err(|error: T::Err| error.to_string())
    }

    fn write(&self, value: &T) -> Value {
        value.to_string().into()
    }
}

/// A keyword that stands for no value, or else another kind.
pub(super) struct KeywordOr<K>(pub &'static str, pub K);

impl<T, K: ValueKind<T>> ValueKind<Option<T>> for KeywordOr<K> {
    fn describe_allowed_values(&self) -> String {
        format!("\"{}\" or {}", self.0, self.1.describe_allowed_values())
    }

    fn read(&self, value: &Value) -> Result<Option<T>, String> {
        if get_text(value).eq_ignore_ascii_case(self.0) {
            return Ok(None);
        }
        self.1.read(value).map(Some)
    }

    fn write(&self, value: &Option<T>) -> Value {
        value.as_ref().map_or_else(|| self.0.into(), |value| self.1.write(value))
    }
}

/// An array, or one text with commas.
pub(super) struct List<K>(pub K);

impl<T, K: ValueKind<T>> ValueKind<Vec<T>> for List<K> {
    fn describe_allowed_values(&self) -> String {
        format!("a list, each item {}", self.0.describe_allowed_values())
    }

    fn read(&self, value: &Value) -> Result<Vec<T>, String> {
        let elements = value.as_array().cloned().unwrap_or_else(|| {
            get_text(value)
                .split(',')
                .filter(|element| !element.is_empty())
                .map(Value::from)
                .collect()
        });
        elements.iter().map(|element| self.0.read(element)).collect()
    }

    fn write(&self, value: &Vec<T>) -> Value {
        Value::Array(value.iter().map(|element| self.0.write(element)).collect())
    }
}

/// A table: the description of its keys, and the kind of its values.
pub(super) struct Table<K>(pub &'static str, pub K);

impl<Key: FromStr + Display + Ord, T, K: ValueKind<T>> ValueKind<BTreeMap<Key, T>> for Table<K> {
    fn describe_allowed_values(&self) -> String {
        format!("a table from {} to {}", self.0, self.1.describe_allowed_values())
    }

    fn read(&self, value: &Value) -> Result<BTreeMap<Key, T>, String> {
        let read_entry = |(key, value): (&String, &Value)| {
            let entry = key.parse().ok().zip(self.1.read(value).ok());
            entry.ok_or_else(|| format!("see the entry {key:?}"))
        };
        value.as_table().ok_or_else(String::new)?.iter().map(read_entry).collect()
    }

    fn write(&self, value: &BTreeMap<Key, T>) -> Value {
        let entries = value.iter().map(|(key, value)| (key.to_string(), self.1.write(value)));
        Value::Table(entries.collect())
    }
}
