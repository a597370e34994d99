//! Keeps the generated part of a manual page equal to the code. `UPDATE_DOCS=1` rewrites it.

const MARKER: &str =
    "<!-- The rest of this page comes from the code: UPDATE_DOCS=1 cargo test manual -->\n\n";

pub(crate) fn check_generated_section(page: &str, generated_section: &str) {
    let path = format!("{}/../docs/{page}", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(&path).unwrap();
    let (preamble, current_section) = text.split_once(MARKER).expect("the page has the marker");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, [preamble, MARKER, generated_section].concat()).unwrap();
    } else {
        assert!(
            current_section == generated_section,
            "docs/{page} is out of date; run this with UPDATE_DOCS=1"
        );
    }
}
