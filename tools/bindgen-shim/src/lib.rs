//! A current bindgen under the version number that `rdma-sys` asks for.
//!
//! bindgen 0.59 panics on the names that libclang 16 and later give to anonymous types. The
//! builder calls that `rdma-sys` makes all still exist, so a re-export is the whole cure.

pub use current::*;
