//! One crate's modules, parsed far enough to resolve a path to the module that defines node.
//!
//! Code under `#[cfg(test)]` and the bodies of macros are skipped.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Attribute, Fields, Ident, ImplItem, Item, Type, UseTree, Visibility};

/// The segments of a path. That of a module or a definition starts below the crate root.
type ItemPath = Vec<String>;

/// Bounds the resolution of globs, which may be cyclic.
const MAX_RESOLUTION_DEPTH: usize = 8;

pub struct SourceTree {
    workspace: PathBuf,
    modules: BTreeMap<ItemPath, Module>,
}

/// A reference to an item of the same crate. A re-export is none: its users import the definition.
pub struct Import {
    pub from: PathBuf,
    pub to: PathBuf,
    pub description: String,
}

pub struct TypeSummary {
    pub description: String,
    pub is_exported: bool,
    pub field_count: usize,
    /// Inherent methods and associated functions.
    pub method_count: usize,
    pub method_files: BTreeSet<PathBuf>,
}

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// `a/` for `a/mod.rs` and `a/b.rs`, and for `a.rs` too if that directory exists. The crate
    /// root counts as a directory of its own, as it is the top layer and cannot be moved.
    directory: PathBuf,
    definitions: BTreeSet<String>,
    field_counts: BTreeMap<String, usize>,
    aliases: BTreeMap<String, ItemPath>,
    globs: Vec<ItemPath>,
    public_names: BTreeSet<String>,
    references: BTreeSet<ItemPath>,
    /// The type and the method count of each inherent `impl`.
    impls: Vec<(ItemPath, usize)>,
}

impl SourceTree {
    /// `get_root_file` and all paths in results are relative to `workspace`.
    pub fn parse(workspace: &Path, root_file: &Path) -> Self {
        let mut tree = Self { workspace: workspace.into(), modules: BTreeMap::new() };
        tree.add_file(Vec::new(), root_file, root_file.parent().unwrap());
        tree
    }

    pub fn get_root_file(&self) -> &Path {
        &self.modules[&Vec::new()].file
    }

    pub fn list_imports(&self) -> Vec<Import> {
        let mut imports = Vec::new();
        for (module_path, module) in &self.modules {
            for reference in &module.references {
                let Some(target) = self.resolve_path(module_path, reference, 0) else { continue };
                let (name, parent) = match target.split_last() {
                    Some(parts) if !self.modules.contains_key(&target) => parts,
                    _ => continue,
                };
                imports.push(Import {
                    from: module.directory.clone(),
                    to: self.modules[parent].directory.clone(),
                    description: format!("{} uses {name}", module.file.display()),
                });
            }
        }
        imports
    }

    pub fn list_types(&self) -> Vec<TypeSummary> {
        let exports = self.list_exports(&[]);
        let mut types = BTreeMap::new();
        for (module_path, module) in &self.modules {
            for (name, &field_count) in &module.field_counts {
                let path = join_path(module_path, name);
                let summary = TypeSummary {
                    description: format!("{name} ({})", module.file.display()),
                    is_exported: exports.contains(&path),
                    field_count,
                    method_count: 0,
                    method_files: BTreeSet::new(),
                };
                types.insert(path, summary);
            }
        }
        for (module_path, module) in &self.modules {
            for (type_path, method_count) in &module.impls {
                let path = self.resolve_path(module_path, type_path, 0);
                if let Some(summary) = path.and_then(|path| types.get_mut(&path)) {
                    summary.method_count += method_count;
                    summary.method_files.insert(module.file.clone());
                }
            }
        }
        types.into_values().collect()
    }

    /// The definitions that other crates can name through `module_path`. `raw` is left out, as its
    /// types are internal ones that only the provider uses.
    fn list_exports(&self, module_path: &[String]) -> BTreeSet<ItemPath> {
        let names = self.modules[module_path].public_names.iter().filter(|name| *name != "raw");
        let paths = names.filter_map(|name| self.resolve_name(module_path, name, 0));
        paths
            .flat_map(|path| match self.modules.contains_key(&path) {
                true => self.list_exports(&path),
                false => BTreeSet::from([path]),
            })
            .collect()
    }

    /// The module or the module-level item that `path` names, unless it is in another crate.
    fn resolve_path(&self, scope: &[String], path: &[String], depth: usize) -> Option<ItemPath> {
        let mut current_path = scope.to_vec();
        for segment in path {
            if !self.modules.contains_key(&current_path) {
                break;
            }
            match segment.as_str() {
                "crate" => current_path.clear(),
                "self" => {}
                "super" => drop(current_path.pop()),
                name => current_path = self.resolve_name(&current_path, name, depth)?,
            }
        }
        Some(current_path)
    }

    fn resolve_name(&self, scope: &[String], name: &str, depth: usize) -> Option<ItemPath> {
        let module = self.modules.get(scope).filter(|_| depth < MAX_RESOLUTION_DEPTH)?;
        let path = join_path(scope, name);
        if module.definitions.contains(name) || self.modules.contains_key(&path) {
            return Some(path);
        }
        if let Some(alias) = module.aliases.get(name) {
            return self.resolve_path(scope, alias, depth + 1);
        }
        module.globs.iter().filter(|glob| glob[0] != name).find_map(|glob| {
            self.resolve_name(&self.resolve_path(scope, glob, depth + 1)?, name, depth + 1)
        })
    }

    /// `child_directory` is where the files of the module's submodules are.
    fn add_file(&mut self, path: ItemPath, file: &Path, child_directory: &Path) {
        let text = std::fs::read_to_string(self.workspace.join(file))
            .unwrap_or_else(|error| panic!("cannot read {}: {error}", file.display()));
        let syntax = syn::parse_file(&add_range_starts(&text))
            .unwrap_or_else(|error| panic!("cannot parse {}: {error}", file.display()));
        let has_directory = self.workspace.join(child_directory).is_dir();
        let directory = if has_directory { child_directory } else { file.parent().unwrap() };
        let directory = if path.is_empty() { file } else { directory };
        self.add_module(path, [file, directory, child_directory], &syntax.items);
    }

    fn add_module(&mut self, path: ItemPath, locations: [&Path; 3], items: &[Item]) {
        let [file, directory, child_directory] = locations;
        let mut module =
            Module { file: file.into(), directory: directory.into(), ..Module::default() };
        for item in items {
            let Item::Mod(child) = item else {
                module.visit_item(item);
                continue;
            };
            // A file that `#[path]` names belongs to another crate, and is checked there.
            if is_test_only(&child.attrs)
                || child.attrs.iter().any(|node| node.path().is_ident("path"))
            {
                continue;
            }
            let name = child.ident.to_string();
            module.record_visibility(&name, &child.vis);
            let (child_path, subdirectory) = (join_path(&path, &name), child_directory.join(&name));
            if let Some((_, items)) = &child.content {
                self.add_module(child_path, [file, directory, &subdirectory], items);
            } else if self.workspace.join(&subdirectory).join("mod.rs").exists() {
                self.add_file(child_path, &subdirectory.join("mod.rs"), &subdirectory);
            } else {
                self.add_file(child_path, &subdirectory.with_extension("rs"), &subdirectory);
            }
        }
        self.modules.insert(path, module);
    }
}

impl Module {
    fn record_visibility(&mut self, name: &str, visibility: &Visibility) {
        if matches!(visibility, Visibility::Public(_)) {
            self.public_names.insert(name.into());
        }
    }

    fn record_use(&mut self, prefix: &[String], tree: &UseTree, visibility: &Visibility) {
        let (name, alias) = match tree {
            UseTree::Path(node) => {
                let prefix = join_path(prefix, &node.ident.to_string());
                return self.record_use(&prefix, &node.tree, visibility);
            }
            UseTree::Group(node) => {
                return node
                    .items
                    .iter()
                    .for_each(|tree| self.record_use(prefix, tree, visibility));
            }
            UseTree::Glob(_) => return self.globs.push(prefix.to_vec()),
            UseTree::Name(node) => (node.ident.to_string(), node.ident.to_string()),
            UseTree::Rename(node) => (node.ident.to_string(), node.rename.to_string()),
        };
        let alias = if alias == "self" { prefix[prefix.len() - 1].clone() } else { alias };
        let path = join_path(prefix, &name);
        if matches!(visibility, Visibility::Inherited) {
            self.references.insert(path.clone());
        }
        self.record_visibility(&alias, visibility);
        self.aliases.insert(alias, path);
    }

    fn record_definition(&mut self, name: &Ident, visibility: &Visibility) {
        self.record_visibility(&name.to_string(), visibility);
        self.definitions.insert(name.to_string());
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, definition) = match item {
            Item::Const(node) => (&node.attrs, Some((&node.ident, &node.vis))),
            Item::Enum(node) => (&node.attrs, Some((&node.ident, &node.vis))),
            Item::Fn(node) => (&node.attrs, Some((&node.sig.ident, &node.vis))),
            Item::Static(node) => (&node.attrs, Some((&node.ident, &node.vis))),
            Item::Struct(node) => (&node.attrs, Some((&node.ident, &node.vis))),
            Item::Trait(node) => (&node.attrs, Some((&node.ident, &node.vis))),
            Item::Type(node) => (&node.attrs, Some((&node.ident, &node.vis))),
            Item::Union(node) => (&node.attrs, Some((&node.ident, &node.vis))),
            Item::Impl(node) => (&node.attrs, None),
            Item::Use(node) => (&node.attrs, None),
            _ => return,
        };
        if is_test_only(attributes) {
            return;
        }
        if let Some((name, visibility)) = definition {
            self.record_definition(name, visibility);
        }
        match item {
            Item::Use(node) => self.record_use(&[], &node.tree, &node.vis),
            Item::Struct(node) => {
                self.field_counts.insert(node.ident.to_string(), Fields::len(&node.fields));
            }
            Item::Enum(node) => drop(self.field_counts.insert(node.ident.to_string(), 0)),
            Item::Impl(node) if node.trait_.is_none() => {
                let is_method =
                    |item: &&_| matches!(item, ImplItem::Fn(node) if !is_test_only(&node.attrs));
                if let Type::Path(self_type) = &*node.self_ty {
                    let method_count = node.items.iter().filter(is_method).count();
                    self.impls.push((list_segments(&self_type.path), method_count));
                }
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !is_test_only(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A single lowercase segment is usually a local variable, which may shadow an item.
        let segments = list_segments(path);
        if segments.len() > 1 || segments[0].starts_with(char::is_uppercase) {
            self.references.insert(segments);
        }
        visit::visit_path(self, path);
    }

    // `pub(in path)` imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

/// Whether a `cfg` attribute restricts the item to unit tests, loom models or fuzz targets.
fn is_test_only(attributes: &[Attribute]) -> bool {
    let conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.filter_map(|attribute| attribute.meta.require_list().ok()).any(|list| {
        let condition = list.tokens.to_string();
        let first_word =
            condition.split(['(', ')', ',', ' ']).find(|word| !["", "all", "any"].contains(word));
        matches!(first_word, Some("test" | "loom" | "fuzzing"))
    })
}

fn list_segments(path: &syn::Path) -> ItemPath {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

fn join_path(prefix: &[String], name: &str) -> ItemPath {
    prefix.iter().cloned().chain([name.into()]).collect()
}

/// Rewrites `[..END` as `[0..END`, as syn rejects the former in a slice pattern although it is
/// valid.
fn add_range_starts(text: &str) -> String {
    let mut parts = text.split("[..");
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        result += if part.starts_with([',', ']']) { "[.." } else { "[0.." };
        result += part;
    }
    result
}
