//! A link's configuration: its settings, config file, credentials and saved state. Nothing here has a
//! socket or a thread of its own.
//!
//! To add a setting, start at `settings/table.rs`.

pub mod credential_files;
pub mod credentials;
mod endpoint;
pub mod file;
mod host_table;
mod key_permissions;
pub mod keys;
pub(crate) mod link_name;
mod networks;
pub mod protection;
#[cfg(test)]
mod recorded_tests;
pub mod renewal;
mod runtime_files;
mod saved;
mod settings;
pub mod store;

pub use endpoint::{Endpoint, HostName};
pub use host_table::{EndpointLocation, HostTable, SubnetAddress, with_host_part};
pub use runtime_files::{DIRECTORY_VARIABLE, RuntimeFiles};
pub use saved::{Saved, check_row};
pub use settings::{
    Changes, Encryption, FabricChoice, LogLevel, MAX_LIST, Mutability, Setting, SettingError,
    Settings,
};
