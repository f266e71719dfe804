//! Traffic and teardown under load. `tools/test` runs these on Soft-RoCE, and `traffic` and
//! `teardown` on tcp too.

mod replay;
#[cfg(feature = "verbs")]
mod soft_roce;
pub mod teardown;
pub mod traffic;
