//! Replaces a link's credentials, after a command has read its files or they have changed on disk.

use std::time::SystemTime;

use super::Reconciler;
use crate::config::Settings;
use crate::config::credentials::{self, LoadedCredentials};
use crate::config::renewal::{self, Readings, Renewal};
use crate::util::error::Failure;
use crate::wire::Credentials;

impl Reconciler {
    /// The credentials for the `wanted` settings: the files that were just read, and the present
    /// contents of the others. Returns `None` if the link stays as it is in this respect.
    pub(super) fn credentials_for(
        &self,
        wanted: &Settings,
        loaded: Option<LoadedCredentials>,
    ) -> Result<Option<Credentials>, Failure> {
        let paths = wanted.credential_paths();
        if loaded.is_none() && paths == self.settings().credential_paths() {
            return Ok(None);
        }
        let (loaded, nothing) = (loaded.unwrap_or_default(), Credentials::default());
        let present = match &self.resolved.credentials {
            Ok(present) => present,
            Err(_) if loaded.covers(&paths) => &nothing,
            Err(why) => return Err(Failure::refused(why)),
        };
        let new = loaded.into_credentials(&paths, present)?;
        credentials::check_replacement(present, &new, &paths, SystemTime::now())?;
        Ok(Some(new))
    }

    /// Takes the credentials that could not be read at the start.
    pub(super) fn take_late_credentials(
        &mut self,
        loaded: Option<LoadedCredentials>,
    ) -> Result<(), Failure> {
        if self.lacks_credentials()
            && let Some(credentials) = self.credentials_for(self.settings(), loaded)?
        {
            self.resolved.credentials = Ok(credentials);
            self.send_settings();
        }
        Ok(())
    }

    /// Takes the `tls-` files that have changed on disk, as far as they are usable.
    pub(crate) fn renew_credentials(&mut self, readings: &Readings) {
        let Ok(present) = &self.resolved.credentials else { return };
        let (paths, now) = (self.settings().credential_paths(), SystemTime::now());
        let Renewal { credentials, taken, warning } =
            renewal::renew(present, &paths, readings, now);
        for (file, path) in paths.iter().filter(|(file, _)| taken.contains(file)) {
            tracing::info!("{} has changed, and is now in use", file.describe(path));
        }
        let is_new_warning = warning != self.resolved.credential_warning;
        if is_new_warning && let Some(warning) = &warning {
            tracing::warn!("a replacement file is not used: {warning}");
        }
        if is_new_warning || !taken.is_empty() {
            self.resolved.credentials = Ok(credentials);
            self.resolved.credential_warning = warning;
            self.send_settings();
        }
        if let Some(fault) = self.take_new_certificate_fault() {
            tracing::warn!("{fault}");
        }
    }

    /// Says why peers refuse the link's own certificate, unless the last call has said the same.
    pub(crate) fn take_new_certificate_fault(&mut self) -> Option<String> {
        let (present, settings) = (self.resolved.credentials.as_ref().ok()?, self.settings());
        let fault =
            credentials::own_fault(present, &settings.credential_paths(), SystemTime::now());
        let known = std::mem::replace(&mut self.certificate_fault, fault.clone());
        fault.filter(|fault| Some(fault) != known.as_ref())
    }

    pub(crate) fn lacks_credentials(&self) -> bool {
        self.resolved.credentials.is_err()
    }
}
