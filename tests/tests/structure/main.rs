//! Checks the structure rules of `CONTRIBUTING.md` on the source of every crate in the workspace.
//!
//! `cargo test --workspace --test structure -- --nocapture` prints the largest structs.

mod source_tree;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::source_tree::SourceTree;

const MAX_METHOD_FILES: usize = 4;
/// Only this crate has users outside the workspace. The types that it exports are not internal.
const PUBLIC_CRATE_ROOT: &str = "client/src/lib.rs";
const REPORTED_STRUCT_COUNT: usize = 5;

/// Parses every library and binary of the workspace.
fn parse_workspace() -> Vec<SourceTree> {
    let mut command = Command::new(env!("CARGO"));
    let output = command.args(["metadata", "--no-deps", "--format-version=1"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let workspace = Path::new(metadata["workspace_root"].as_str().unwrap());
    let packages = metadata["packages"].as_array().unwrap().iter();
    packages
        .flat_map(|package| package["targets"].as_array().unwrap())
        .filter(|target| ["lib", "cdylib", "bin"].iter().any(|kind| target["kind"][0] == *kind))
        .map(|target| Path::new(target["src_path"].as_str().unwrap()))
        .map(|root| SourceTree::parse(workspace, root.strip_prefix(workspace).unwrap()))
        .collect()
}

/// Describes each pair of directories that import each other, with the imports in each direction.
///
/// An import counts at the level where its two directories diverge: one from `a/x/` to `b/` is an
/// import from `a/` to `b/`, and one from `a/x/y/` to `a/` is an import from `a/x/` to `a/`.
fn find_mutual_imports(tree: &SourceTree) -> Vec<String> {
    let mut edges = BTreeMap::<[PathBuf; 2], BTreeSet<String>>::new();
    for import in tree.list_imports() {
        let common_depth = import.from.iter().zip(&import.to).take_while(|(a, b)| a == b).count();
        let edge = [&import.from, &import.to]
            .map(|directory| directory.iter().take(common_depth + 1).collect::<PathBuf>());
        edges.entry(edge).or_default().insert(import.description);
    }
    let format_imports = |imports: &BTreeSet<String>| {
        let examples: Vec<_> = imports.iter().take(8).map(String::as_str).collect();
        format!("{} imports, such as\n      {}", imports.len(), examples.join("\n      "))
    };
    let describe_pair = |([from, to], forward_imports): (&[PathBuf; 2], _)| {
        let backward_imports = edges.get(&[to.clone(), from.clone()]).filter(|_| from < to)?;
        let (from, to) = (from.display(), to.display());
        let (forward_imports, backward_imports) =
            (format_imports(forward_imports), format_imports(backward_imports));
        Some(format!(
            "{from}/ and {to}/ import each other\n  to {to}/: {forward_imports}\n  to {from}/: {backward_imports}"
        ))
    };
    edges.iter().filter_map(describe_pair).collect()
}

#[test]
fn internal_types_have_methods_in_few_files() {
    let mut types = Vec::new();
    for tree in parse_workspace() {
        let is_public_crate = tree.get_root_file() == Path::new(PUBLIC_CRATE_ROOT);
        types.extend(
            tree.list_types()
                .into_iter()
                .filter(|summary| !is_public_crate || !summary.is_exported),
        );
    }
    types.sort_by_key(|summary| std::cmp::Reverse(summary.field_count + summary.method_count));
    for summary in
        types.iter().filter(|summary| summary.field_count > 0).take(REPORTED_STRUCT_COUNT)
    {
        let (field_count, method_count, files) =
            (summary.field_count, summary.method_count, summary.method_files.len());
        println!(
            "{}: {field_count} fields, {method_count} methods, {files} files",
            summary.description
        );
    }
    let violations: Vec<_> = types
        .iter()
        .filter(|summary| summary.method_files.len() > MAX_METHOD_FILES)
        .map(|summary| format!("{} has methods in {:?}", summary.description, summary.method_files))
        .collect();
    assert!(violations.is_empty(), "the limit is {MAX_METHOD_FILES}:\n{}", violations.join("\n"));
}

#[test]
fn no_two_directories_import_each_other() {
    let violations: Vec<_> = parse_workspace().iter().flat_map(find_mutual_imports).collect();
    assert!(violations.is_empty(), "\n{}", violations.join("\n"));
}

#[test]
fn violations_are_found_through_reexports_and_globs() {
    let workspace = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("lib.rs", "mod a; mod b; mod c; pub use a::A; pub use c::*;"),
        ("a/mod.rs", "pub struct A(u8); impl A { fn f() { crate::b::g() } }"),
        ("b/mod.rs", "use crate::*; pub fn g() {} impl A { fn h() {} } impl Clone for A {}"),
        ("c/mod.rs", "use super::a::A; struct C; #[cfg(test)] impl A { fn i() {} }"),
    ] {
        let path = workspace.path().join("src").join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let tree = SourceTree::parse(workspace.path(), Path::new("src/lib.rs"));
    let violations = find_mutual_imports(&tree);
    assert_eq!(violations.len(), 1, "{violations:?}");
    assert!(violations[0].starts_with("src/a/ and src/b/ "), "{violations:?}");
    let summaries: Vec<_> = tree
        .list_types()
        .iter()
        .map(|summary| {
            (
                summary.is_exported,
                summary.field_count,
                summary.method_count,
                summary.method_files.len(),
            )
        })
        .collect();
    assert_eq!(summaries, [(true, 1, 2, 2), (false, 0, 0, 0)]);
}
