//! A link that exists: its files, its underlay, its daemon, its addresses and its routes.

use std::collections::BTreeSet;
use std::path::Path;

use super::firewall::Needs;
use super::peers::PeerCheck;
use super::reach::ReachCheck;
use super::report::{Report, Status};
use super::{host, rails};
use crate::advice::{self, quoted};
use crate::api::{LinkStatus, Request};
use crate::cli::options::Options;
use crate::cli::target::Target;
use crate::cli::target::netlink;
use crate::config::store;
use crate::config::{self, FabricChoice, Saved, Settings, keys};
use crate::failure::Failure;
use crate::netdev::{Item, Namespace, Step, difference, is_in_use, present_items};
use crate::packet::Mode;

/// The most addresses or routes that one finding names.
const MOST_NAMED: usize = 8;

pub(super) fn examine(
    report: &mut Report,
    target: &Target,
    home: &Namespace,
    is_privileged: bool,
    options: &Options,
) -> Result<(), Failure> {
    let saved @ Saved { settings, netns, config, .. } = &store::load(target.files())?;
    let (dev, name) = (&target.info().name, advice::link(&target.info().name));
    let ibtun =
        options.netns.as_deref().map_or("ibtun".into(), |it| format!("ibtun -n {}", quoted(it)));
    let pid = target.client().pid()?;

    if is_privileged {
        files(report, config.as_deref(), settings);
    }

    let own = target.home()?;
    let here = Namespace::current().map_err(Failure::namespace("."))?;
    let home = own.as_ref().unwrap_or(if netns.is_some() { home } else { &here });
    let checks = || Ok(rails::ports(report, settings));
    let ports = home.within(checks).map_err(Failure::cannot("enter the daemon's namespace"))??;

    let status: LinkStatus = match (target.ask(&Request::ShowLink), pid) {
        (Ok(Some(status)), _) => status,
        (Err(failure), _) if failure == target.client().other_version() => {
            let message = format!("the daemon of {dev} runs another version of ibtun");
            report.fault("daemon", message, format!("{ibtun} link restart {name}"));
            return Ok(());
        }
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
                Some(netns) => {
                    format!("ibtun link add {} netns {}", advice::new_link(dev), quoted(netns))
                }
                None => format!("{ibtun} link add {}", advice::new_link(dev)),
            };
            report.fault("daemon", format!("{dev} has no daemon"), cure);
            if settings.fabric != FabricChoice::Tcp {
                let check = || {
                    host::locked_memory_with_neighbours(report, settings, saved.neighbours.len());
                    Ok(())
                };
                home.within(check).map_err(Failure::cannot("enter the daemon's namespace"))?;
            }
            return Ok(());
        }
    };
    host::locked_memory_of_daemon(report, &status);
    if let Some(why) = &status.waiting_for {
        // The cause has its own finding, or else names its cure.
        report.add(Status::Fault, "link", format!("{dev} has no carrier: {why}"), None, None);
    } else if !target.info().is_up() {
        report.fault("link", format!("{dev} is down"), format!("{ibtun} link set {name} up"));
    } else {
        report.ok("link", format!("{dev} is up, with the daemon {}", status.pid));
        rails::running(report, dev, &status, &format!("{ibtun} link restart {name}"));
        for (name, why) in &status.unresolved {
            let message =
                format!("{dev}: the name {name} has no address: {why}; check DNS and /etc/hosts");
            report.add(Status::Fault, "name", message, None, None);
        }
        missing_items(report, target, saved, &format!("{ibtun} link set {name}"), options)?;
        if is_privileged {
            let config = config.as_deref();
            let reach =
                ReachCheck { target, settings, needs: Needs::of(&status), home, ports: &ports };
            PeerCheck { target, settings, config, ibtun, home, ports: &ports, reach }
                .run(report)?;
        }
    }
    Ok(())
}

/// Those that the next start will read. An error in one names its own cure.
fn files(report: &mut Report, file: Option<&Path>, settings: &Settings) {
    let read = file.map(config::file::read).transpose();
    let read =
        read.and_then(|file| keys::load_for(file.as_ref().map_or(settings, |it| &it.settings)));
    match read {
        Err(failure) => report.add(Status::Fault, "files", failure, None, None),
        Ok(Some(keys)) if keys.contains(&None) => {
            let message = "the key file has the line `none`, so peers need no key yet";
            report.add(Status::Note, "files", message, None, None);
        }
        Ok(_) => {}
    }
}

/// What the link was given and its device lacks. `set` is how a command that changes it begins.
fn missing_items(
    report: &mut Report,
    target: &Target,
    saved: &Saved,
    set: &str,
    options: &Options,
) -> Result<(), Failure> {
    let (dev, settings) = (&target.info().name, &saved.settings);
    let (netlink, index) = (netlink()?, target.info().index);
    let unlisted = Failure::cannot("list the addresses and routes");
    // An Ethernet link may serve a bridge, or macvlans in other namespaces.
    let needs_address = settings.mode == Mode::Ip && settings.networks().next().is_none();
    if needs_address && !is_in_use(&netlink, index).map_err(&unlisted)? {
        let message = format!("{dev} has no address and no route, so nothing is sent through it");
        report.fault("address", message, format!("{set} address ADDRESS/LENGTH"));
    }
    for subnet in
        settings.subnet.iter().filter(|it| !saved.taken.iter().any(|net| net.trunc() == **it))
    {
        let message = format!(
            "{dev} has no address in {subnet}: no neighbour there names this host, and the host part \
             of `local` is no free address"
        );
        report.fault("address", message, format!("{set} address ADDRESS/LENGTH subnet none"));
    }
    if let Some(bridge) = target.info().bridge.filter(|_| settings.networks().next().is_some()) {
        let bridge = netlink.link(bridge).map_err(&unlisted)?.map(|it| it.name).unwrap_or_default();
        let message = format!(
            "{dev} is a port of {bridge}, which takes all of its frames, so its own addresses are of no \
             use. Give them to {bridge} instead"
        );
        report.fault("address", message, format!("{set} address none subnet none"));
    }
    let present = present_items(&netlink, index).map_err(&unlisted)?;
    let (mut addresses, mut routes) = (Vec::new(), Vec::new());
    for step in difference(&saved.items(), &BTreeSet::new(), &present) {
        match step {
            Step::Add(item @ Item::Address(_)) => addresses.push(item),
            Step::Add(item) => routes.push(item),
            Step::Delete(_) => {}
        }
    }
    let all =
        settings.words().into_iter().filter(|(name, _)| name == "address" || name == "subnet");
    let all: Vec<_> = all.map(|(name, net)| format!("{name} {net}")).collect();
    for (check, missing, words) in
        [("address", addresses, all.join(" ")), ("route", routes, "up".into())]
    {
        if missing.is_empty() {
            continue;
        }
        let named: Vec<_> = missing.iter().take(MOST_NAMED).map(Item::to_string).collect();
        let mut message = format!("{dev} has lost its {}", named.join(", its "));
        if missing.len() > MOST_NAMED {
            message = format!("{message}, and {} more", missing.len() - MOST_NAMED);
        }
        let mut cure = format!("{set} {words}");
        if missing.iter().any(|item| item.needs_ipv6())
            && let Some(turn_on) = ipv6_cure(dev, options)
        {
            message += "; IPv6 is off";
            cure = format!("{turn_on} && {cure}");
        }
        report.fault(check, message, cure);
    }
    Ok(())
}

/// The command that turns IPv6 on for a device in this thread's namespace, if it is off.
fn ipv6_cure(dev: &str, options: &Options) -> Option<String> {
    let key = format!("net/ipv6/conf/{dev}/disable_ipv6");
    if std::fs::read_to_string(format!("/proc/sys/{key}")).ok()?.trim() == "0" {
        return None;
    }
    let sysctl = format!("sysctl -w {}", quoted(&format!("{key}=0")));
    let namespace = options.netns.as_deref().and_then(|which| Namespace::open(which).ok());
    Some(match namespace.as_ref().and_then(Namespace::path) {
        Some(path) => format!("nsenter --net={} {sysctl}", quoted(&path.to_string_lossy())),
        None => sysctl,
    })
}
