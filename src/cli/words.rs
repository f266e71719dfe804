//! See `grammar/words.rs`.
