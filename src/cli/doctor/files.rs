//! Checks of the config, key and certificate files that a link's next start will read, and of
//! settings that are probably unintended.
//!
//! None of these findings has a fix. The error about a file already says what to do.

use std::time::SystemTime;

use super::certificates;
use super::report::Report;
use crate::api::LinkStatus;
use crate::config::{Encryption, Saved, Settings, credentials, file, protection};
use crate::packet::Mode;

/// The default MTU of IP mode. Older config files set it explicitly in Ethernet mode too.
const IP_MODE_MTU: u32 = 65520;

/// `user` is the owner of the link's run-time files.
pub(super) fn check(report: &mut Report, dev: &str, saved: &Saved, user: Option<u32>) {
    let file = match saved.config.as_deref().map(file::read).transpose() {
        Ok(file) => file,
        Err(failure) => return report.fault("files", format!("{dev}: {}", failure.message)),
    };
    let running = &saved.settings;
    if let Some(file) = &file
        && let Some(why) = protection::missing_from_file(running, &file.settings)
    {
        report.fault("files", format!("{dev}: {why}"));
    }

    let next = file.map(|file| file.keeping(&saved.protection()).settings);
    let strength = |settings: &Settings| (settings.has_credentials(), settings.encryption());
    if next.as_ref().is_some_and(|next| strength(next) > strength(running)) {
        let message = format!(
            "{dev}: the config file asks for a key, a certificate or encryption, which the link \
             does not use yet. After the next reload or restart, it will refuse peers that have \
             neither a key nor a certificate"
        );
        report.note("files", message);
    }
    check_credentials(report, dev, next.as_ref().unwrap_or(running), user);
    if running.has_credentials() && running.encryption() == Encryption::Off {
        let proof = if running.key_file.is_some() { "a key" } else { "a certificate" };
        let message = format!(
            "{dev}: the link has {proof} and `encrypt off`, so its traffic is not encrypted unless \
             a peer asks for that, although encryption is the default. You can set `encrypt on` on \
             one host at a time, without an outage"
        );
        report.note("files", message);
    }
    if running.mode == Mode::Ethernet && running.mtu == IP_MODE_MTU {
        let message = format!(
            "{dev}: the link has `mtu 65520`, although the default in Ethernet mode is 1500. If \
             the link is in a bridge, lower the MTU: a bridge silently drops frames that are too \
             large for its other ports"
        );
        report.note("files", message);
    }
}

/// Checks that a daemon with `watch` has applied its files.
pub(super) fn check_daemon(report: &mut Report, dev: &str, status: &LinkStatus) {
    if let Some(why) = &status.config_warning {
        report.fault("files", format!("{dev}: {why}"));
    }
}

/// Checks the key file and the `tls-` files of these settings, for a daemon that runs as `user`.
/// `subject` is the name of the link, or says what else the settings belong to.
pub(super) fn check_credentials(
    report: &mut Report,
    subject: &str,
    settings: &Settings,
    user: Option<u32>,
) {
    let credentials = match credentials::load_for(settings, user) {
        Ok(credentials) => credentials,
        Err(failure) => return report.fault("files", format!("{subject}: {}", failure.message)),
    };
    if credentials.keys().contains(&None) {
        let message = format!(
            "{subject}: the key file has the line `none`, so peers need no key yet, and \
             connections without a key are not encrypted. Remove that line once every member uses \
             the key"
        );
        report.note("files", message);
    }
    if settings.key_file.is_some() && credentials.has_authority() {
        let message = format!(
            "{subject}: both `key-file` and `tls-ca` are set, so the shared key still admits a \
             revoked host. Remove `key-file` once every member has a certificate"
        );
        report.note("files", message);
    }
    certificates::check_credentials(report, subject, settings, &credentials, SystemTime::now());
}
