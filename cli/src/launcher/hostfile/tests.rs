//! Host files, and the placements that they give.

use proptest::prelude::*;

use super::HostFile;
use crate::launcher::layout::Layout;

/// Each rank's host, or the error.
fn compute_placement(text: &str, size: Option<u32>) -> String {
    match HostFile::parse(text, "hosts").and_then(|file| Layout::from_host_file(file, size)) {
        Ok(layout) => {
            layout.to_string().split_whitespace().skip(1).step_by(2).collect::<Vec<_>>().join(" ")
        }
        Err(error) => format!("{error:#}"),
    }
}

#[test]
fn each_host_syntax_yields_expected_placement() {
    for (text, hosts) in [
        ("a\na\nb\n", "a a b"),
        ("a\nb\nA\nb", "a b a b"),
        ("a slots=2 max_slots=4\nb count = 1\nc max-slots=2\nd slots=0", "a a b c c"),
        ("a:2\nb slots=2\na\nc:1 binding=user:0,1 ifhn=c-ib", "a a b b a c"),
        ("me@a:2\nb username=you port=2222", "a a b"),
        ("\u{feff}# rack 1\r\n\r\n\ta\tslots=2  # two\r\nb \r\n", "a a b"),
        ("a\rb\r", "a b"),
        ("/* rack\n x # */ a /* y */ slots=2 // /*\nb/**/c # /*\n/*\nd\n*/", "a a b c"),
        ("a:2:ib0\nb:mlx5_0\nc:1:mlx5_0:1\n[fd00::2]:2:ib0", "a a b c fd00::2 fd00::2"),
        ("n[1-2] m3\na:2 ^m3\nb c slots=2\nd[1, 3]", "n1 n2 a a b b c c d1 d3"),
        (
            "fd00::1\n[fd00::2]:2\nme@::1 slots=1\nfe80::1%ib0",
            "fd00::1 fd00::2 fd00::2 ::1 fe80::1%ib0",
        ),
        ("n.east\nn.west\n10.0.0.1:2", "n.east n.west 10.0.0.1 10.0.0.1"),
        ("n[09-10]:2, m[1,3]\n^m1", "n09 n09 n10 n10 m3"),
    ] {
        assert_eq!(compute_placement(text, None), hosts, "{text:?}");
    }
}

#[test]
fn rank_count_truncates_or_wraps_the_slot_list() {
    assert_eq!(compute_placement("a:2\nb:2", Some(3)), "a a b");
    assert_eq!(compute_placement("a:2\nb", Some(7)), "a a b a a b a");
    assert_eq!(compute_placement("a slots=1 max_slots=2\nb", Some(6)), "a b a b b b");
    assert!(compute_placement("a max_slots=2", Some(3)).contains("allow 2 ranks, not 3"));
    assert!(compute_placement("a", Some(5000)).contains("at most 4096"));
}

#[test]
fn parse_error_reports_line_number_and_cause() {
    for (line, expected_error) in [
        ("b slots=many", "\"many\""),
        ("b:-1", "\"-1\""),
        ("b slot=2", "\"slot\" is not a keyword"),
        ("b 4", "slots=N"),
        ("b slots 4", "slots=N"),
        ("b slots=4 c", "slots=N"),
        ("b:many", "\"many\""),
        ("b:2:3", "not an adapter's name"),
        ("b /* c", "has no */"),
        ("b:2 slots=3", "both 3 and 2"),
        ("b slots=3 max_slots=2", "max_slots=2"),
        ("b:4000000000", "at most 16777216 ranks"),
        ("b[3-1]", "backwards"),
        ("you@a", "both me and you"),
        ("-v", "not a host's name"),
        ("-l@b", "not a user's name"),
        ("b;c", "not a host's name"),
    ] {
        let error = compute_placement(&format!("me@a\r\n{line}\r\n"), None);
        assert!(
            error.starts_with("hosts:2: ") && error.contains(expected_error),
            "{line}: {error}"
        );
    }
    assert_eq!(compute_placement("# nothing\n", None), "hosts names no host with a slot");
}

proptest! {
    #[test]
    fn placement_is_independent_of_syntax(
        entries in prop::collection::vec((0..4u8, 1..5usize, 0..4u8), 1..12),
        line_ending in prop::sample::select(vec!["\n", "\r\n", " \t\n\n", " # note\n"]),
    ) {
        let (mut lines, mut expected) = (Vec::new(), Vec::new());
        for (host, slots, syntax) in entries {
            let name = format!("n.{host}");
            expected.extend(vec![name.clone(); slots]);
            match syntax {
                0 => lines.extend(vec![name; slots]),
                1 => lines.push(format!("{name}:{slots}")),
                2 => lines.push(format!("me@{name} slots={slots}")),
                _ => lines.push(format!("\t{name}\tcpu = {slots}")),
            }
        }
        prop_assert_eq!(compute_placement(&lines.join(line_ending), None), expected.join(" "));
    }

    #[test]
    fn arbitrary_input_yields_error_or_ssh_safe_names(
        chunks in prop::collection::vec(prop::sample::select(vec![
            "a", "1", "30", "-", "[", "]", ":", "::", "@", "^", ",", " ", "\n", "=", "slots",
            "max_slots", "/*", "*/", "#", "%", "$", "é",
        ]), 0..16),
        size in prop::option::of(1..40u32),
    ) {
        let file = HostFile::parse(&chunks.concat(), "hosts");
        if let Ok(layout) = file.and_then(|file| Layout::from_host_file(file, size)) {
            let mut ranks: Vec<_> = layout.nodes.iter().flat_map(|node| node.ranks.clone()).collect();
            ranks.sort_unstable();
            prop_assert!(ranks.into_iter().eq(0..size.unwrap_or(layout.size())));
            for name in layout.nodes.iter().map(|node| &node.host.name) {
                prop_assert!(!name.starts_with('-') && !name.contains(['$', ' ', '[', '@']));
            }
        }
    }
}
