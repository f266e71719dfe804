//! The files that a link's next start will read, and the protection that they give it.

use super::report::{Report, Status};
use crate::config::{Saved, Settings, file, keys, protection};
use crate::packet::Mode;
use crate::wire::Encryption;

/// The default MTU of IP mode, which older config files spell out for Ethernet mode too.
const IP_MODE_MTU: u32 = 65520;

/// An error in a file already says what to do, so these findings have no cure.
pub(super) fn check(report: &mut Report, dev: &str, saved: &Saved, user: Option<u32>) {
    let mut add = |status, message: &str| {
        report.add(status, "files", format!("{dev}: {message}"), None, None);
    };
    let file = match saved.config.as_deref().map(file::read).transpose() {
        Ok(file) => file,
        Err(failure) => return add(Status::Fault, &failure.message),
    };
    let running = &saved.settings;
    if let Some(why) =
        file.as_ref().and_then(|it| protection::missing_from_file(running, &it.settings))
    {
        add(Status::Fault, &why);
    }
    let next = file.map(|file| file.keeping(&saved.protection()).settings);
    let gains_protection = |next: &Settings| {
        (next.key_file.is_some(), next.encryption())
            > (running.key_file.is_some(), running.encryption())
    };
    if next.as_ref().is_some_and(gains_protection) {
        add(
            Status::Note,
            "its config file asks for a key or for encryption that the link does not use yet. After the \
             next reload or restart, it will refuse peers that lack them. To begin to encrypt with no \
             outage, first put `encrypt = \"prefer\"` into the file on every host",
        );
    }
    match keys::load_for(next.as_ref().unwrap_or(running), user) {
        Err(failure) => add(Status::Fault, &failure.message),
        Ok(Some(keys)) if keys.contains(&None) => add(
            Status::Note,
            "the key file has the line `none`, so peers need no key yet, and connections without a \
             key are in the clear",
        ),
        Ok(_) => {}
    }
    if running.key_file.is_some() && running.encryption() == Encryption::Off {
        add(
            Status::Note,
            "the link has a key and `encrypt off`, so its traffic is in the clear, although the \
             default is to encrypt. To convert a cluster, set `encrypt prefer` on every host, and \
             then `encrypt on`",
        );
    }
    if running.mode == Mode::Ethernet && running.mtu == IP_MODE_MTU {
        add(
            Status::Note,
            "the link has `mtu 65520`, although the default in Ethernet mode is 1500. A bridge drops \
             frames that are too large for its other ports, and sends no error",
        );
    }
}
