//! Works out the state that a link should have after a start, `link set`, a reload or a restart.
//!
//! Nothing here changes the link. The result is the input of [`Reconciler::reconcile`].

use std::path::PathBuf;

use super::interface::Required;
use super::{Reconciler, host_limits};
use crate::config::credential_files::{CredentialFile, CredentialPaths};
use crate::config::credentials::LoadedCredentials;
use crate::config::protection::{self, Protection, Waiver};
use crate::config::{Changes, Saved, Settings, file};
use crate::daemon::process::launch::{Launch, LaunchMode};
use crate::daemon::thread_messages::{LinkChange, LoadedFiles};
use crate::netdev::{LinkInfo, owner_tag};
use crate::util::error::Failure;

/// The state that a link should have.
pub(crate) struct WantedState {
    pub state: Saved,
    /// The credential files that were read for this state. The others keep their present contents.
    pub credentials: Option<LoadedCredentials>,
    pub trigger: Trigger,
}

/// Why a link is being reconciled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trigger {
    /// The daemon is starting, and its workers do not carry packets yet.
    Start(LaunchMode),
    /// `link set`.
    Set {
        /// Whether the command gives `address` or `subnet`, even with the present value.
        names_addresses: bool,
    },
    /// `link reload` or SIGHUP.
    Reload,
    /// `link restart`, in the old daemon. The new daemon then reconciles again as it starts.
    Restart,
}

impl Trigger {
    pub(super) fn survives_errors(self) -> bool {
        matches!(self, Self::Start(mode) if mode.survives_errors())
    }

    /// Whether a failure must restore the device. A new link has nothing to return to. A rollback would
    /// treat the addresses of an adopted device's owner as the link's own, and they would then be
    /// deleted with the link.
    pub(super) fn rolls_back(self) -> bool {
        match self {
            Self::Start(mode) => mode.is_trial(),
            _ => true,
        }
    }

    /// The addresses and routes without which the change fails.
    pub(super) fn required_items(self) -> Required {
        match self {
            _ if self.survives_errors() => Required::Nothing,
            Self::Set { names_addresses: true } => Required::NewAndAddresses,
            _ => Required::New,
        }
    }
}

/// The file to read before a change can be made.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum FileToRead {
    /// A config file, followed by the credential files that it names.
    Config {
        path: PathBuf,
        /// The credentials and encryption that the link keeps if the config file omits them.
        protection: Protection,
    },
    Credentials(CredentialPaths),
}

/// The state for a daemon that a user or a service manager starts.
///
/// `config` is the config file on the command line, `previous` is what the last daemon saved, and
/// `device` is any device that already has the link's name.
pub(crate) fn at_start(
    launch: &Launch,
    config: Option<Saved>,
    previous: Option<&Saved>,
    device: Option<&LinkInfo>,
) -> Result<Saved, Failure> {
    let changes = &launch.changes;
    let mut state = match (config, previous) {
        (Some(config), None) => config,
        (Some(config), Some(previous)) => config.keeping(&previous.protection()),
        (None, Some(previous)) => match &previous.config {
            Some(path) if changes.is_empty() => file::read(path)?.keeping(&previous.protection()),
            _ => {
                let settings = previous.changed_settings(changes)?;
                Saved { settings, config: None, ..previous.clone() }
            }
        },
        (None, None) => Saved::new(Settings::default().changed(changes)?),
    };
    protection::check_kept(&state.settings)?;
    if let Some(device) = device {
        if previous.is_none() && owner_tag::has_key(device) {
            check_credentials_are_not_forgotten(&state, launch)?;
        }
        state.settings.fit_to(device)?;
    }
    host_limits::fit(&mut state.settings)?;
    Ok(state)
}

/// If a link had credentials and its saved state is lost, the new settings must mention them.
/// Otherwise the link would admit peers without any, although nobody asked for that.
fn check_credentials_are_not_forgotten(state: &Saved, launch: &Launch) -> Result<(), Failure> {
    let is_waived = |file: CredentialFile| {
        names_setting(&launch.changes, file.setting()) || state.waivers.contains(&Waiver::of(file))
    };
    if state.settings.has_credentials()
        || [CredentialFile::Secrets, CredentialFile::Ca].into_iter().any(is_waived)
    {
        return Ok(());
    }
    Err(Failure::mistake(format!(
        "the link {} had a key or a certificate, and these settings have neither; give its `key-file` \
         or its `tls-` files, or `key-file none` to let peers in without them",
        launch.name
    )))
}

impl Reconciler {
    /// The file that must be read before this change can be made, if there is one.
    pub(crate) fn file_to_read(&self, change: &LinkChange) -> Result<Option<FileToRead>, Failure> {
        let saved = self.saved();
        let to_read =
            |paths: CredentialPaths| (!paths.is_empty()).then_some(FileToRead::Credentials(paths));
        let names_any = |changes: &Changes, files: &[CredentialFile]| {
            files.iter().any(|file| names_setting(changes, file.setting()))
        };
        match change {
            LinkChange::Set { changes, .. } if names_any(changes, &CredentialFile::ALL) => {
                let mut paths = saved.settings.changed(changes)?.credential_paths();
                // A bad file that the command does not concern must not make it fail.
                paths
                    .retain(|file, _| self.lacks_credentials() || names_any(changes, file.group()));
                Ok(to_read(paths))
            }
            LinkChange::Restart { changes, file: None } if !changes.is_empty() => {
                Ok(to_read(saved.settings.changed(changes)?.credential_paths()))
            }
            LinkChange::Reload(file) | LinkChange::Restart { file, .. } => {
                Ok(match file.clone().or_else(|| saved.config.clone()) {
                    Some(path) => Some(FileToRead::Config { path, protection: saved.protection() }),
                    None => to_read(saved.settings.credential_paths()),
                })
            }
            LinkChange::LoadCredentials => Ok(to_read(saved.settings.credential_paths())),
            _ => Ok(None),
        }
    }

    pub(super) fn wanted_by_set(
        &self,
        changes: &Changes,
        files: LoadedFiles,
    ) -> Result<WantedState, Failure> {
        let settings = self.saved().changed_settings(changes)?;
        let state = Saved { settings, ..self.saved().clone() };
        let names_addresses = names_setting(changes, "address") || names_setting(changes, "subnet");
        Ok(WantedState {
            state,
            credentials: files.credentials,
            trigger: Trigger::Set { names_addresses },
        })
    }

    pub(super) fn wanted_by_reload(&self, files: LoadedFiles) -> Result<WantedState, Failure> {
        let mut state = self.state_from_config(files.config)?;
        // A file that omits `queues` accepts the number that the daemon chose at its start.
        state.settings.queues = state.settings.queues.or(self.settings().queues);
        Ok(WantedState { state, credentials: files.credentials, trigger: Trigger::Reload })
    }

    pub(super) fn wanted_by_restart(
        &self,
        changes: &Changes,
        files: LoadedFiles,
    ) -> Result<WantedState, Failure> {
        let mut state = self.state_from_config(files.config)?;
        state.settings = state.changed_settings(changes)?;
        state.settings.fit_to(self.interface.info())?;
        host_limits::fit(&mut state.settings)?;
        Ok(WantedState { state, credentials: files.credentials, trigger: Trigger::Restart })
    }

    /// The state that a config file describes, or the present state if no file was read. The link
    /// keeps credentials or encryption that the file merely omits, and logs a warning about that.
    fn state_from_config(&self, config: Option<Saved>) -> Result<Saved, Failure> {
        let present = self.saved();
        let Some(mut config) = config else { return Ok(present.clone()) };
        if config.netns.is_some() && config.netns != present.netns {
            return Err(Failure::refused(
                "`netns` cannot change; delete the link and add it again",
            ));
        }
        present.settings.check_same_device(&config.settings)?;
        config.settings.fit_to(self.interface.info())?;

        let in_file = config.settings.clone();
        let state = config.keeping(&present.protection());
        protection::check_kept(&state.settings)?;
        if let Some(warning) = protection::missing_from_file(&state.settings, &in_file) {
            tracing::warn!("{warning}");
        }
        Ok(Saved { netns: present.netns.clone(), ..state })
    }
}

fn names_setting(changes: &Changes, setting: &str) -> bool {
    changes.iter().any(|(name, _)| name == setting)
}
