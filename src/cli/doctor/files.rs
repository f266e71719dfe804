//! Checks of the config file and the key file that a link's next start will read, and of settings
//! that are probably unintended.
//!
//! None of these findings has a fix. The error about a file already says what to do.

use super::report::Report;
use crate::config::{Saved, Settings, file, keys, protection};
use crate::packet::Mode;
use crate::wire::Encryption;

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
    let strength = |settings: &Settings| (settings.key_file.is_some(), settings.encryption());
    if next.as_ref().is_some_and(|next| strength(next) > strength(running)) {
        let message = format!(
            "{dev}: the config file asks for a key or for encryption, which the link does not use \
             yet. After the next reload or restart, it will refuse peers that lack them. To turn \
             on encryption without an outage, first put `encrypt = \"prefer\"` into the file on \
             every host"
        );
        report.note("files", message);
    }
    match keys::load_for(next.as_ref().unwrap_or(running), user) {
        Err(failure) => report.fault("files", format!("{dev}: {}", failure.message)),
        Ok(Some(keys)) if keys.contains(&None) => {
            let message = format!(
                "{dev}: the key file has the line `none`, so peers need no key yet, and \
                 connections without a key are not encrypted. Remove that line once every member \
                 uses the key"
            );
            report.note("files", message);
        }
        Ok(_) => {}
    }
    if running.key_file.is_some() && running.encryption() == Encryption::Off {
        let message = format!(
            "{dev}: the link has a key and `encrypt off`, so its traffic is not encrypted, \
             although encryption is the default. To turn it on without an outage, set `encrypt \
             prefer` on every host, and then `encrypt on`"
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
