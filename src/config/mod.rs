//! What a user says about a link: settings, the config file, keys and saved state. Nothing here
//! has a socket or a thread of its own.

mod directory;
mod endpoint;
pub mod file;
pub mod keys;
pub(crate) mod link_name;
mod networks;
pub mod protection;
#[cfg(test)]
mod recorded_tests;
mod runtime;
mod saved;
mod secrecy;
mod settings;
pub mod store;
mod text;
mod values;

pub use directory::{Choice, Directory, Place, with_host_part};
pub use endpoint::{Endpoint, HostName};
pub use runtime::{DIRECTORY_VARIABLE, Files};
pub use saved::{Saved, check_row};
pub use settings::{Changes, SettingError, Settings};
pub use values::{FabricChoice, LogLevel, MAX_LIST};
