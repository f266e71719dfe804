//! Decides when a daemon that was started with `watch` applies its config file and its key file.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::file_watcher::ConfigHashes;

/// How soon files that were refused are tried again. The cause may lie outside them, such as an
/// address or a certificate that does not exist yet.
const RETRY: Duration = Duration::from_secs(10);

/// A config file with which a daemon could not start, although it had passed the checks.
#[derive(Serialize, Deserialize)]
pub(crate) struct FailedStart {
    /// The hash of the file's contents.
    pub hash: Vec<u8>,
    pub reason: String,
}

pub(crate) struct ConfigFollower {
    /// The files as they were last tried.
    tried: Option<ConfigHashes>,
    is_applying: bool,
    retry_at: Option<Instant>,
    /// Whether the key file has changed since [`Self::take_new_key`].
    has_new_key: bool,
    failed_start: Option<FailedStart>,
}

impl ConfigFollower {
    pub(crate) fn new(failed_start: Option<FailedStart>) -> Self {
        Self { tried: None, is_applying: false, retry_at: None, has_new_key: false, failed_start }
    }

    /// Returns true if the files must now be applied. [`Self::finish`] must then be called.
    pub(super) fn begin(&mut self, on_disk: ConfigHashes, now: Instant) -> bool {
        let is_due =
            self.tried.as_ref() != Some(&on_disk) || self.retry_at.is_some_and(|at| at <= now);
        if self.is_applying || !is_due {
            return false;
        }
        self.failed_start.take_if(|failed| on_disk.config.as_ref() != Ok(&failed.hash));
        self.has_new_key |= self.tried.as_ref().is_none_or(|tried| tried.key != on_disk.key);
        (self.tried, self.is_applying) = (Some(on_disk), true);
        true
    }

    pub(super) fn finish(&mut self, should_retry: bool, now: Instant) {
        self.is_applying = false;
        self.retry_at = should_retry.then_some(now + RETRY);
    }

    /// Makes the next poll apply the files again. Call this when a command has read them, because the
    /// command may have applied different contents.
    pub(super) fn forget(&mut self) {
        self.tried = None;
    }

    pub(super) fn take_new_key(&mut self) -> bool {
        std::mem::take(&mut self.has_new_key)
    }

    /// If a daemon has already failed to start with the current config file, this is the reason.
    pub(super) fn known_failure(&self) -> Option<&str> {
        self.failed_start.as_ref().map(|failed| failed.reason.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(config: &str) -> ConfigHashes {
        ConfigHashes { config: Ok(config.into()), key: None }
    }

    #[test]
    fn files_are_applied_once_and_one_at_a_time_and_again_after_a_refusal_or_a_command() {
        let (mut follower, now) = (ConfigFollower::new(None), Instant::now());
        assert!(follower.begin(files("a"), now) && !follower.begin(files("b"), now));
        follower.finish(false, now);
        assert!(!follower.begin(files("a"), now + RETRY) && follower.begin(files("b"), now));
        follower.finish(true, now);
        assert!(!follower.begin(files("b"), now) && follower.begin(files("b"), now + RETRY));
        follower.finish(false, now);
        follower.forget();
        assert!(follower.begin(files("b"), now));
    }

    #[test]
    fn a_failed_start_is_remembered_until_the_file_changes() {
        let failed = FailedStart { hash: "a".into(), reason: "why".into() };
        let (mut follower, now) = (ConfigFollower::new(Some(failed)), Instant::now());
        for (config, known) in [("a", Some("why")), ("b", None), ("a", None)] {
            assert!(follower.begin(files(config), now));
            assert_eq!(follower.known_failure(), known);
            follower.finish(true, now);
        }
    }
}
