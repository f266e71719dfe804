//! See `check_limits` in `grammar/arguments.rs`.
