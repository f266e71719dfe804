//! The shape of `src/`: files form no circle, folders depend only downward, and no struct's fields
//! are open to a whole folder.
//!
//! A file imports another if it names an item that the other defines, by whatever re-exports. That
//! covers a `use`, a re-export, an `impl` and a path in a macro. Code under `#[cfg(test)]` is exempt.
#![allow(clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, UseTree, Visibility};

/// Each may import only those after it. A top-level file that is not listed takes its place from
/// its imports: it is below all that use it.
const LAYERS: [&str; 15] = [
    "cli", "daemon", "api", "config", "engine", "control", "datapath", "fabric", "netdev", "wire",
    "packet", "routes", "ring", "rcu", "pool",
];

/// All that `cli` may import from `daemon`. It reaches one that runs only through `api`.
const STARTS_A_DAEMON: [&str; 2] = ["daemon/launch.rs", "daemon/process.rs"];

/// The segments of a path. That of a module is from the crate's root, without `crate`.
type Segments = Vec<String>;

/// What one module defines, and the paths that it names, as they are written.
#[derive(Default)]
struct Module {
    file: String,
    items: BTreeSet<String>,
    uses: Vec<(String, Segments)>,
    globs: Vec<Segments>,
    paths: Vec<Segments>,
    open_fields: Vec<String>,
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok()).any(|list| {
        let condition = list.tokens.to_string().replace(' ', "");
        list.path.is_ident("cfg") && (condition == "test" || condition.starts_with("all(test,"))
    })
}

/// An item's attributes, and the name that it defines, unless that is a module's.
fn describe(item: &Item) -> (&[Attribute], Option<&syn::Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Impl(item) => (&item.attrs, None),
        Item::Mod(item) => (&item.attrs, None),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}

fn joined(prefix: &[String], last: &impl ToString) -> Segments {
    [prefix, &[last.to_string()]].concat()
}

impl Module {
    fn note_use(&mut self, prefix: &[String], tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
            UseTree::Path(path) => return self.note_use(&joined(prefix, &path.ident), &path.tree),
            UseTree::Glob(_) => return self.globs.push(prefix.to_vec()),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.note_use(prefix, tree);
                }
                return;
            }
        };
        let alias =
            if alias == "self" { prefix.last().unwrap().clone() } else { alias.to_string() };
        self.uses.push((alias, joined(prefix, name)));
        self.paths.push(joined(prefix, name));
    }

    /// A macro's input is not parsed, so each run of names with `::` between them counts as a path.
    fn note_tokens(&mut self, tokens: TokenStream) {
        let mut path = Vec::new();
        let mut colons = 0;
        for token in tokens {
            match token {
                TokenTree::Punct(punct) if punct.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(name) if colons == 2 => path.push(name.to_string()),
                TokenTree::Ident(name) => {
                    self.paths.push(std::mem::replace(&mut path, vec![name.to_string()]));
                }
                TokenTree::Group(group) => self.note_tokens(group.stream()),
                _ => {}
            }
            colons = 0;
        }
        self.paths.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        if !is_test_only(describe(item).0) && !matches!(item, Item::Mod(_)) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_test_only(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.note_use(&[], &item.tree);
    }

    fn visit_item_struct(&mut self, item: &syn::ItemStruct) {
        for (place, field) in item.fields.iter().enumerate() {
            if matches!(field.vis, Visibility::Restricted(_)) && !is_test_only(&field.attrs) {
                let name = field.ident.as_ref().map_or(place.to_string(), ToString::to_string);
                self.open_fields.push(format!("{}: {}.{name}", self.file, item.ident));
            }
        }
        visit::visit_item_struct(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.note_tokens(call.tokens.clone());
    }
}

/// What a name may stand for. One name can be both, as `ring::table` is.
#[derive(Clone)]
enum Meaning {
    Module(Segments),
    Item { file: String, name: String },
}

/// For each file, the files that it imports, each with one item that it takes from there.
type Imports = BTreeMap<String, BTreeMap<String, String>>;

/// The modules of a crate, by their paths.
struct Source(BTreeMap<Segments, Module>);

impl Source {
    fn ours() -> Self {
        Self::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"))
    }

    fn read(root: &Path) -> Self {
        let mut source = Self(BTreeMap::new());
        source.read_file(root, &[], "lib.rs");
        source
    }

    fn read_file(&mut self, root: &Path, path: &[String], file: &str) {
        let text = std::fs::read_to_string(root.join(file));
        let text = text.unwrap_or_else(|error| panic!("{file}: {error}"));
        self.read_items(root, path, file, &syn::parse_file(&text).unwrap().items);
    }

    fn read_items(&mut self, root: &Path, path: &[String], file: &str, items: &[Item]) {
        let mut module = Module { file: file.into(), ..Module::default() };
        for item in items {
            let (attributes, name) = describe(item);
            if is_test_only(attributes) {
                continue;
            }
            module.items.extend(name.map(ToString::to_string));
            module.visit_item(item);

            let Item::Mod(child) = item else { continue };
            let path = joined(path, &child.ident);
            let stem = path.join("/");
            if let Some((_, items)) = &child.content {
                self.read_items(root, &path, file, items);
            } else if root.join(&stem).join("mod.rs").exists() {
                self.read_file(root, &path, &format!("{stem}/mod.rs"));
            } else {
                self.read_file(root, &path, &format!("{stem}.rs"));
            }
        }
        self.0.insert(path.to_vec(), module);
    }

    /// What `path` means in the module `from`. Nothing, if it is local or of another crate.
    ///
    /// `asking` has the look-ups that are under way, as a `use` may lead back to its own name.
    fn resolve(&self, from: &[String], path: &[String], asking: &[Segments]) -> Vec<Meaning> {
        let mut meanings = vec![Meaning::Module(from.to_vec())];
        for name in path {
            let module = meanings.iter().find_map(|meaning| match meaning {
                Meaning::Module(module) => Some(module),
                Meaning::Item { .. } => None,
            });
            // The rest names a part of the item, such as a method.
            let Some(module) = module else { break };
            meanings = self.look_up(module, name, asking);
        }
        meanings
    }

    fn look_up(&self, path: &[String], name: &str, asking: &[Segments]) -> Vec<Meaning> {
        match name {
            "crate" => return vec![Meaning::Module(Vec::new())],
            "self" => return vec![Meaning::Module(path.to_vec())],
            "super" => return vec![Meaning::Module(path[..path.len() - 1].to_vec())],
            _ => {}
        }
        let (module, child) = (&self.0[path], joined(path, &name));
        let mut meanings = Vec::new();
        if self.0.contains_key(&child) {
            meanings.push(Meaning::Module(child.clone()));
        }
        if module.items.contains(name) {
            meanings.push(Meaning::Item { file: module.file.clone(), name: name.into() });
        }
        if asking.contains(&child) {
            return meanings;
        }
        let asking = [asking, &[child]].concat();
        for (_, target) in module.uses.iter().filter(|(alias, _)| alias == name) {
            meanings.extend(self.resolve(path, target, &asking));
        }
        if meanings.is_empty() {
            for glob in &module.globs {
                if let [Meaning::Module(other), ..] = &self.resolve(path, glob, &asking)[..] {
                    meanings.extend(self.look_up(other, name, &asking));
                }
            }
        }
        meanings
    }

    fn imports(&self) -> Imports {
        let mut imports = Imports::new();
        for (path, module) in &self.0 {
            let imported = imports.entry(module.file.clone()).or_default();
            let named: BTreeSet<_> = module.paths.iter().chain(&module.globs).collect();
            for meaning in named.into_iter().flat_map(|named| self.resolve(path, named, &[])) {
                if let Meaning::Item { file, name } = meaning
                    && file != module.file
                {
                    imported.entry(file).or_insert(name);
                }
            }
        }
        imports
    }

    /// The shortest circle through each file that is in one.
    fn circles(&self) -> Vec<String> {
        let imports = self.imports();
        let mut circles = BTreeSet::new();
        for file in imports.keys() {
            let trails = trails(&imports, file, |_| true);
            let Some(mut circle) = trails.into_iter().find(|trail| trail.last() == Some(&file))
            else {
                continue;
            };
            // Each circle starts at its first file by name, so that it is told only once.
            circle.pop();
            let first = (0..circle.len()).min_by_key(|&place| circle[place]).unwrap();
            circle.rotate_left(first);
            circle.push(circle[0]);
            circles.insert(tell(&imports, &circle));
        }
        circles.into_iter().collect()
    }

    /// The imports that go against [`LAYERS`], directly or through files that are not listed.
    fn upward_imports(&self) -> Vec<String> {
        let imports = self.imports();
        let mut faults = Vec::new();
        for file in imports.keys() {
            let Some(from) = layer(file) else {
                if file.contains('/') {
                    faults.push(format!("{file} is in a folder that has no place in LAYERS"));
                }
                continue;
            };
            for trail in trails(&imports, file, |file| layer(file).is_none()) {
                let last = trail[trail.len() - 1];
                let Some(to) = layer(last) else { continue };
                let is_allowed = match (LAYERS[from], LAYERS[to]) {
                    ("cli", "daemon") => STARTS_A_DAEMON.contains(&&last[..]),
                    _ if from == to => trail.len() == 2,
                    _ => from < to,
                };
                if !is_allowed {
                    faults.push(tell(&imports, &trail));
                }
            }
        }
        faults
    }

    fn open_fields(&self) -> Vec<String> {
        self.0.values().flat_map(|module| module.open_fields.clone()).collect()
    }
}

/// The place of a file in [`LAYERS`].
fn layer(file: &str) -> Option<usize> {
    LAYERS.iter().position(|&layer| file.split(['/', '.']).next() == Some(layer))
}

/// The shortest trail of imports from `start` to each file that it reaches, going on only from
/// files that `passes` accepts.
fn trails<'a>(
    imports: &'a Imports,
    start: &'a String,
    passes: impl Fn(&str) -> bool,
) -> Vec<Vec<&'a String>> {
    let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
    let mut unfinished = VecDeque::from([vec![start]]);
    while let Some(trail) = unfinished.pop_front() {
        for next in imports[trail[trail.len() - 1]].keys().filter(|&next| seen.insert(next)) {
            let longer = [&trail[..], &[next]].concat();
            if passes(next) {
                unfinished.push_back(longer.clone());
            }
            found.push(longer);
        }
    }
    found
}

/// A trail in words, such as `a.rs -> b.rs (Item)`.
fn tell(imports: &Imports, trail: &[&String]) -> String {
    let mut words = vec![trail[0].clone()];
    for step in trail.windows(2) {
        words.push(format!("{} ({})", step[1], imports[step[0]][step[1]]));
    }
    words.join(" -> ")
}

#[track_caller]
fn assert_none(what: &str, faults: &[String]) {
    assert!(faults.is_empty(), "{what}:\n    {}\n", faults.join("\n    "));
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_none("these files form circles", &Source::ours().circles());
}

#[test]
fn folders_depend_only_downward() {
    assert_none("these imports go against the layers", &Source::ours().upward_imports());
}

#[test]
fn no_field_of_a_struct_is_open_to_a_folder() {
    assert_none("these fields should be private", &Source::ours().open_fields());
}

#[test]
fn each_kind_of_fault_is_found_through_re_exports_and_macros_but_not_in_tests() {
    let root = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("lib.rs", "mod cli; mod daemon; mod mail; mod ring; mod stray;"),
        ("cli.rs", "use crate::daemon::{self, process::run}; fn go(_: daemon::Daemon) {}"),
        ("daemon/mod.rs", "mod process; pub struct Daemon(pub u8, pub(crate) u8);"),
        ("daemon/process.rs", "pub fn run() {}"),
        ("mail.rs", "pub fn send() { dbg!(crate::daemon::Daemon(1, 2)); }"),
        ("ring/mod.rs", "mod a; mod b; pub use a::A as Renamed; pub use b::*;"),
        ("ring/a.rs", "pub struct A { pub(super) b: super::B } #[cfg(test)] use crate::cli::go;"),
        ("ring/b.rs", "pub struct B; impl super::Renamed { fn f() { crate::mail::send() } }"),
        ("stray/mod.rs", ""),
    ] {
        let path = root.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let source = Source::read(root.path());
    assert_eq!(source.circles(), ["ring/a.rs -> ring/b.rs (B) -> ring/a.rs (A)"]);
    assert_eq!(
        source.upward_imports(),
        [
            "cli.rs -> daemon/mod.rs (Daemon)",
            "ring/b.rs -> mail.rs (send) -> daemon/mod.rs (Daemon)",
            "stray/mod.rs is in a folder that has no place in LAYERS",
        ]
    );
    assert_eq!(source.open_fields(), ["daemon/mod.rs: Daemon.1", "ring/a.rs: A.b"]);
}
