//! What every part of the state machine is given to work with.

use super::admission::Admission;
use super::config::Config;
use super::error_log::ErrorLog;
use super::outbox::Outbox;

/// The link's settings, and the parts that serve all the others. It holds no table.
pub struct Context {
    pub config: Config,
    /// Whether the device is administratively up and has carrier.
    pub up: bool,
    pub admission: Admission,
    pub errors: ErrorLog,
    pub outbox: Outbox,
    /// For jitter. It is no secret.
    pub random: fastrand::Rng,
}
