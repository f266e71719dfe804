//! What a release has promised to its users, held by running that release against this build.
//!
//! `tools/test promises` builds each release, and names its directory in `IBTUN_TEST_RELEASE`.

mod config;
mod output;
mod release;
mod upgrade;
