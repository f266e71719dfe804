//! Decides when a daemon that was started with `watch` applies its config file and its key file.

use std::time::{Duration, Instant};

use super::file_watcher::Reading;

/// How soon files that were refused are tried again. The cause may lie outside them, such as an
/// address or a certificate that has yet to appear.
const RETRY: Duration = Duration::from_secs(10);

/// The contents of the config file and of any key file.
pub(super) type Contents = Vec<Reading>;

#[derive(Default)]
pub(super) struct ConfigFollower {
    /// The contents that were last tried.
    tried: Option<Contents>,
    is_applying: bool,
    retry_at: Option<Instant>,
}

impl ConfigFollower {
    /// Returns true if the files must now be applied. [`Self::finish`] must then be called with the
    /// result.
    pub(super) fn begin(&mut self, on_disk: Contents, now: Instant) -> bool {
        let is_due =
            self.tried.as_ref() != Some(&on_disk) || self.retry_at.is_some_and(|at| at <= now);
        if self.is_applying || !is_due {
            return false;
        }
        (self.tried, self.is_applying) = (Some(on_disk), true);
        true
    }

    pub(super) fn finish(&mut self, was_refused: bool, now: Instant) {
        self.is_applying = false;
        self.retry_at = was_refused.then_some(now + RETRY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contents_are_applied_once_and_one_at_a_time_and_refused_ones_are_retried() {
        let (mut follower, now) = (ConfigFollower::default(), Instant::now());
        let contents = |text: &str| vec![Ok(text.into())];
        assert!(follower.begin(contents("a"), now) && !follower.begin(contents("b"), now));
        follower.finish(false, now);
        assert!(!follower.begin(contents("a"), now + RETRY) && follower.begin(contents("b"), now));
        follower.finish(true, now);
        assert!(!follower.begin(contents("b"), now) && follower.begin(contents("b"), now + RETRY));
    }
}
