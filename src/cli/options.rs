//! See `grammar/options.rs`.

pub(super) use super::grammar::Options;
