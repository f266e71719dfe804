//! Tests on tcp that take too long for `tools/test`. `tools/test all` runs them.

mod large;
mod prometheus;
mod vm;
