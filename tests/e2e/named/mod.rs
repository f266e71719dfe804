//! Long tests that run only when their part of `tools/test` is named, or from `tools/soak`.

mod capture;
mod install;
mod soak;
#[cfg(feature = "verbs")]
mod valgrind;
