//! Slurm's node lists.
//!
//! ```
//! let nodes = trunkline::launcher::node_list::expand("r1-[09-10],login")?;
//! assert_eq!(nodes, ["r1-09", "r1-10", "login"]);
//! # Ok::<(), trunkline::launcher::node_list::NodeListError>(())
//! ```

use trunkline_proto::limits::MAX_NODES;

/// The longest name that DNS allows.
pub const MAX_HOST_BYTES: usize = 253;

/// Text that is not a node list.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NodeListError {
    /// There is no name in it.
    #[error("it names no node")]
    Empty,
    /// A bracket is unmatched.
    #[error("its brackets do not pair up")]
    Unpaired,
    /// Something between brackets is neither a number nor a range.
    #[error("{0:?} is not a number or a range such as 01-16")]
    NotARange(String),
    /// A range's end is less than its start.
    #[error("the range {0} runs backwards")]
    Reversed(String),
    /// It expands to more nodes than a job can have.
    #[error("it names more than {MAX_NODES} nodes")]
    TooMany,
    /// It expands to a name longer than [`MAX_HOST_BYTES`].
    #[error("it holds a name of more than {MAX_HOST_BYTES} bytes")]
    TooLong,
}

/// Expands `list` into host names, preserving order and duplicates.
pub fn expand(list: &str) -> Result<Vec<String>, NodeListError> {
    let mut is_in_brackets = false;
    let is_separator = |character: char| {
        is_in_brackets = (is_in_brackets || character == '[') && character != ']';
        !is_in_brackets && (character == ',' || character.is_whitespace())
    };
    let mut nodes = Vec::new();
    for pattern in list.split(is_separator).filter(|pattern| !pattern.is_empty()) {
        nodes.extend(expand_pattern(pattern, MAX_NODES as usize - nodes.len())?);
    }
    if nodes.is_empty() { Err(NodeListError::Empty) } else { Ok(nodes) }
}

/// Expands one name with any number of bracketed parts, to at most `max_count` names.
fn expand_pattern(mut pattern: &str, max_count: usize) -> Result<Vec<String>, NodeListError> {
    let mut names = vec![String::new()];
    while !pattern.is_empty() {
        let suffixes;
        (suffixes, pattern) = match pattern.strip_prefix('[') {
            Some(bracket_contents) => {
                let (ranges, remainder) =
                    bracket_contents.split_once(']').ok_or(NodeListError::Unpaired)?;
                (expand_ranges(ranges)?, remainder)
            }
            None => {
                let (text, remainder) =
                    pattern.split_at(pattern.find('[').unwrap_or(pattern.len()));
                if text.contains(']') {
                    return Err(NodeListError::Unpaired);
                }
                (vec![text.to_owned()], remainder)
            }
        };
        if names.len() * suffixes.len() > max_count {
            return Err(NodeListError::TooMany);
        }
        if get_max_length(&names) + get_max_length(&suffixes) > MAX_HOST_BYTES {
            return Err(NodeListError::TooLong);
        }
        let pairs = names.iter().flat_map(|name| suffixes.iter().map(move |suffix| (name, suffix)));
        names = pairs.map(|(name, suffix)| format!("{name}{suffix}")).collect();
    }
    Ok(names)
}

fn get_max_length(texts: &[String]) -> usize {
    texts.iter().map(String::len).max().unwrap_or(0)
}

/// Expands `1-3,07`. Each range is padded to the width of its first number.
fn expand_ranges(ranges: &str) -> Result<Vec<String>, NodeListError> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let parse_number = |digits: &str| {
            if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
                return Err(NodeListError::NotARange(range.to_owned()));
            }
            if digits.len() > MAX_HOST_BYTES {
                return Err(NodeListError::TooLong);
            }
            digits.parse::<u64>().map_err(|_| NodeListError::TooMany)
        };
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) = (first.len(), parse_number(first)?, parse_number(last)?);
        let span = last.checked_sub(first).ok_or_else(|| NodeListError::Reversed(range.into()))?;
        if span >= u64::from(MAX_NODES) - numbers.len() as u64 {
            return Err(NodeListError::TooMany);
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn expansion_matches_slurm() {
        for (list, nodes) in [
            ("n", "n"),
            ("r1-[09-10]", "r1-09 r1-10"),
            ("n[8-11]", "n8 n9 n10 n11"),
            ("a[1-3,7],b05", "a1 a2 a3 a7 b05"),
            ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
            ("n[1-2].ib, n1\n", "n1.ib n2.ib n1"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), nodes);
        }
        let padded_names = expand("node[01-16]").unwrap();
        assert_eq!(
            (padded_names.len(), &*padded_names[0], &*padded_names[15]),
            (16, "node01", "node16")
        );
    }

    #[test]
    fn reversed_unclosed_and_oversized_lists_are_rejected() {
        use NodeListError::*;
        for (list, error) in [
            (" ,", Empty),
            ("n[5-3]", Reversed("5-3".into())),
            ("n[1-3", Unpaired),
            ("n1-3]", Unpaired),
            ("n[]", NotARange(String::new())),
            ("n[1-+3]", NotARange("1-+3".into())),
            ("n[0-18446744073709551615]", TooMany),
            ("n[1-99999999999999999999999]", TooMany),
            ("r[1-300]n[1-300]", TooMany),
            ("a[1-65536],b", TooMany),
            (&"n".repeat(300), TooLong),
        ] {
            assert_eq!(expand(list), Err(error), "{list}");
        }
    }

    proptest! {
        #[test]
        fn arbitrary_input_yields_valid_names_or_error(list in prop::collection::vec(
            prop::sample::select(vec!["n", "[", "]", ",", "-", "0", "7", "12", " ", "é"]), 0..14
        )) {
            for name in expand(&list.concat()).unwrap_or_default() {
                prop_assert!(!name.is_empty() && !name.contains(['[', ']', ',', ' ']));
            }
        }
    }
}
