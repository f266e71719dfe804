//! A link that exists: its files, its underlay, its daemon and its addresses.

use std::path::Path;

use super::peers::Patient;
use super::{Report, Status, host, quoted};
use crate::api::{LinkStatus, Request};
use crate::cli::target::netlink;
use crate::cli::{Options, Target};
use crate::config::store;
use crate::config::{self, FabricKind, Saved, Settings, keys};
use crate::failure::Failure;
use crate::netdev::Namespace;

pub(super) fn examine(
    report: &mut Report,
    target: &Target,
    home: &Namespace,
    is_privileged: bool,
    options: &Options,
) -> Result<(), Failure> {
    let Saved { settings, netns, config, .. } = &store::load(&target.files)?;
    let (dev, name) = (&target.info.name, quoted(&target.info.name));
    let ibtun =
        options.netns.as_deref().map_or("ibtun".into(), |it| format!("ibtun -n {}", quoted(it)));
    let pid = target.client().pid()?;

    if is_privileged {
        files(report, config.as_deref(), settings);
    }

    let own = pid.and_then(|pid| Namespace::open(&format!("/proc/{pid}/ns/net")).ok());
    let here = Namespace::current().map_err(Failure::namespace("."))?;
    let home = own.as_ref().unwrap_or(if netns.is_some() { home } else { &here });
    let checks =
        || Ok(host::underlay(report, Some(settings.local), settings.fabric == FabricKind::Verbs));
    let wire = home.within(checks).map_err(Failure::cannot("enter the daemon's namespace"))??;

    let status: LinkStatus = match (target.ask(&Request::ShowLink), pid) {
        (Ok(Some(status)), _) => status,
        (Err(_), Some(pid)) => {
            report.fault(
                "daemon",
                format!("the daemon of {dev} does not answer"),
                format!("kill -CONT {pid}"),
            );
            return Ok(());
        }
        _ => {
            let unit =
                config.as_ref().filter(|&it| *it == Path::new(&format!("/etc/ibtun/{dev}.toml")));
            let cure = match netns {
                _ if unit.is_some() && Path::new("/run/systemd/system").exists() => {
                    format!("systemctl restart {}", quoted(&format!("ibtun@{dev}")))
                }
                Some(netns) => format!("ibtun link add {name} netns {}", quoted(netns)),
                None => format!("{ibtun} link add {name}"),
            };
            report.fault("daemon", format!("{dev} has no daemon"), cure);
            if settings.fabric == FabricKind::Verbs {
                host::locked_memory(report, settings);
            }
            return Ok(());
        }
    };
    if let Some(why) = status.waiting_for {
        // The cause has its own finding, or else names its cure.
        report.add(Status::Fault, "link", format!("{dev} has no carrier: {why}"), None, None);
    } else if !target.info.is_up() {
        report.fault("link", format!("{dev} is down"), format!("{ibtun} link set {name} up"));
    } else {
        report.ok("link", format!("{dev} is up, with the daemon {}", status.pid));
        addresses(report, target, settings, &format!("{ibtun} link set {name}"))?;
        if is_privileged {
            let config = config.as_deref();
            Patient { target, settings, config, ibtun, name, home, wire }.peers(report)?;
        }
    }
    Ok(())
}

/// Those that the next start will read. An error in one names its own cure.
fn files(report: &mut Report, file: Option<&Path>, settings: &Settings) {
    let read = file.map(config::file::read).transpose().and_then(|file| {
        let key_file = file.map_or(settings.key_file.clone(), |it| it.settings.key_file);
        key_file.as_deref().map(keys::load).transpose()
    });
    if let Err(failure) = read {
        report.add(Status::Fault, "files", failure, None, None);
    }
}

/// `set` is how a command that changes the link begins.
fn addresses(
    report: &mut Report,
    target: &Target,
    settings: &Settings,
    set: &str,
) -> Result<(), Failure> {
    let present = netlink()?.addresses().map_err(Failure::cannot("list the addresses"))?;
    let is_missing =
        |net: &_| !present.iter().any(|it| (it.index, &it.net) == (target.info.index, net));
    if let Some(missing) = settings.possible_addresses().find(is_missing) {
        let all: Vec<_> = settings.address.iter().map(|net| format!("address {net}")).collect();
        let message = format!("{} has lost its address {missing}", target.info.name);
        report.fault("address", message, format!("{set} {}", all.join(" ")));
    }
    Ok(())
}
