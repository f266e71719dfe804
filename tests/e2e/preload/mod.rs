//! C libraries that are preloaded into a daemon, and what they report.

use crate::lab::{Lab, quote};

/// Compiles `name.c` from this folder, once for all tests, and gives the result's path for a shell.
pub fn compile(lab: &Lab, name: &str, options: &str) -> String {
    let source = quote(&format!("{}/tests/e2e/preload/{name}.c", env!("CARGO_MANIFEST_DIR")));
    let output = format!("\"$TMPDIR/{name}\"");
    lab.sh.run(&format!("[ -e {output} ] || cc -Wall -Werror {source} {options} -o {output}"));
    output
}

/// What to put before a command to preload the library `name`.
pub fn preload(lab: &Lab, name: &str) -> String {
    let library = compile(lab, name, "-shared -fPIC");
    format!("LD_PRELOAD={library} PRELOAD_LOG={}", lab.file("reports.log"))
}

/// Every line that a library has reported in this lab.
pub fn reports(lab: &Lab) -> Vec<String> {
    let text = std::fs::read_to_string(lab.file("reports.log")).unwrap_or_default();
    text.lines().map(String::from).collect()
}

/// How often this line was reported.
pub fn count(lab: &Lab, line: &str) -> usize {
    reports(lab).iter().filter(|it| *it == line).count()
}
