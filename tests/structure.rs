//! The layers of `src/` depend only on the layers below them.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::{Path, PathBuf};

/// Each layer may use only those after it.
const LAYERS: [&str; 15] = [
    "cli", "daemon", "api", "config", "control", "worker", "rail", "netdev", "wire", "packet",
    "util", "ring", "rcu", "pool", "sync",
];

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        Err(_) if path.extension() == Some("rs".as_ref()) => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// The layers above `layer` that a piece of source code names. A path to another layer always
/// begins with `crate::`, and may go on with a group in braces.
fn layers_above(layer: &str, source: &str) -> Vec<&'static str> {
    let mut named = Vec::new();
    for path in source.split("crate::").skip(1) {
        let group = path.strip_prefix('{').and_then(|rest| rest.split(';').next());
        for item in group.map_or(vec![path], |group| group.split(',').collect()) {
            named.extend(item.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next());
        }
    }
    LAYERS.into_iter().take_while(|&it| it != layer).filter(|it| named.contains(it)).collect()
}

#[test]
fn each_layer_uses_only_the_layers_below_it() {
    let mut faults = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let layer = path.file_stem().unwrap().to_str().unwrap();
        if layer == "lib" || layer == "main" {
            continue;
        }
        assert!(LAYERS.contains(&layer), "{layer} has no place among the layers");
        for file in rust_files(&path) {
            for above in layers_above(layer, &fs::read_to_string(&file).unwrap()) {
                faults.push(format!("{} uses {above}", file.display()));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_layer_is_found_in_a_path_and_in_a_group() {
    let source = "use crate::{wire, control::Link}; use crate::rail::Queue; crate::cli::main();";
    assert_eq!(layers_above("worker", source), ["cli", "control"]);
}
