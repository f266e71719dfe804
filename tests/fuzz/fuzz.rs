//! Fuzzes the target that the corpus directory in `IBTUN_FUZZ_CORPUS` is named after.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use ibtun_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let corpus = PathBuf::from(std::env::var_os("IBTUN_FUZZ_CORPUS").expect("a corpus"));
    let target = TARGETS.iter().find(|target| corpus.ends_with(target.name)).expect("a target");
    for (number, example) in target.examples.iter().enumerate() {
        std::fs::write(corpus.join(format!("example{number}")), example).expect("a corpus");
    }
    target
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |bytes: &[u8]| (TARGET.check)(bytes));
