//! What the releases have promised to their users, checked against the files in `tests/recorded`.

mod output;
mod upgrade;

/// The text of a file in `tests/recorded`.
fn recorded(name: &str) -> String {
    let path = format!("{}/tests/recorded/{name}", env!("CARGO_MANIFEST_DIR"));
    std::fs::read_to_string(&path).expect(&path)
}
