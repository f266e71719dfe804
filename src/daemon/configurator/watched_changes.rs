//! What the configurator does when the files of a daemon with `watch` have changed.

use std::time::Instant;

use super::config_follower::ConfigFollower;
use super::file_reader::Job;
use super::{ConfiguratorLoop, LinkChange, LoadedFiles, Origin, Update};
use crate::config::protection;
use crate::util::error::Failure;

impl ConfiguratorLoop {
    /// Queues a reload if the config file or the key file has changed.
    pub(super) fn follow_config(&mut self, now: Instant) {
        if let Some((follower, on_disk)) = self.follower.as_mut().zip(self.watcher.config_hashes())
            && follower.begin(on_disk, now)
        {
            let change = LinkChange::Reload(None);
            self.jobs.push_back(Job { origin: Origin::Watch, change, requested: now });
        }
    }

    /// Reloads the link with the files that were read, or restarts the daemon if the config file needs
    /// that. Returns false if the files were refused.
    pub(super) fn apply_watched(&mut self, files: LoadedFiles) -> bool {
        // Only a rollback of this change may suppress the retry, so an earlier rollback is forgotten.
        self.link.take_rollback();
        let in_file = files.config.as_ref().map(|config| config.settings.clone());
        let outcome = match self.link.check_watched(files.config.as_ref()) {
            Ok(false) => self.make_change(LinkChange::Reload(None), files),
            Ok(true) => match self.check_restart(files) {
                Ok(()) => {
                    self.end(Update::Restart(Origin::Watch));
                    return true;
                }
                refused => refused,
            },
            Err(failure) => Err(failure),
        };
        if let Err(failure) = outcome {
            self.refuse_watched(&failure);
            return false;
        }
        if let Some(follower) = &mut self.follower {
            follower.finish(false, Instant::now());
        }
        // No command prints this warning, so it is kept in the link's status.
        let lacks = in_file.and_then(|it| protection::missing_from_file(self.link.settings(), &it));
        if lacks.is_none() {
            tracing::info!("the link matches its watched files");
        }
        self.link.set_config_warning(lacks);
        true
    }

    fn check_restart(&self, files: LoadedFiles) -> Result<(), Failure> {
        match self.follower.as_ref().and_then(ConfigFollower::known_failure) {
            Some(reason) => Err(Failure::refused(reason)),
            None => self.link.check_restart(files),
        }
    }

    pub(super) fn refuse_watched(&mut self, failure: &Failure) {
        let Some(follower) = &mut self.follower else { return };
        let now = Instant::now();
        // If the kernel refused a part of the change, each retry would change the device for a moment.
        follower.finish(!self.link.take_rollback(), now);
        // A mistake in the config file must not delay the rotation of the key.
        if let Some(path) =
            self.link.settings().key_file.as_ref().filter(|_| follower.take_new_key())
        {
            let changes = vec![("key-file".into(), path.to_string_lossy().into())];
            let change = LinkChange::Set { changes, up: None };
            self.jobs.push_back(Job { origin: Origin::WatchedKey, change, requested: now });
        }
        self.link
            .set_config_warning(Some(format!("the link keeps its previous settings: {failure}")));
    }

    /// Refuses a command that would replace the watched config file with another file, or would restart
    /// the daemon with a file that is known to make it fail.
    pub(super) fn check_against_watch(&self, change: &LinkChange) -> Result<(), Failure> {
        let Some((follower, watched)) =
            self.follower.as_ref().zip(self.link.saved().config.as_ref())
        else {
            return Ok(());
        };
        match (change, follower.known_failure()) {
            (LinkChange::Reload(Some(file)) | LinkChange::Restart { file: Some(file), .. }, _)
                if file != watched =>
            {
                Err(Failure::refused(format!(
                    "the daemon watches {watched:?}; change that file, or stop the daemon first"
                )))
            }
            (LinkChange::Restart { changes, .. }, Some(reason)) if changes.is_empty() => {
                Err(Failure::refused(format!("the daemon cannot start with {watched:?}: {reason}")))
            }
            _ => Ok(()),
        }
    }
}
