//! A link that exists: its files, its underlay, its daemon, its addresses and its routes.

use std::collections::BTreeSet;
use std::path::Path;

use super::firewall::Needs;
use super::peers::PeerCheck;
use super::reach::ReachCheck;
use super::report::{Report, Status};
use super::{daemon, derived, host, rails};
use crate::api::{LinkStatus, Request};
use crate::cli::options::Options;
use crate::cli::target::Target;
use crate::cli::target::netlink;
use crate::config::link_name;
use crate::config::store;
use crate::config::{FabricChoice, Saved};
use crate::netdev::{Item, Namespace, Step, difference, is_in_use, present_items};
use crate::packet::Mode;
use crate::util::failure::Failure;
use crate::util::shell_quote::{self, quoted};

/// The most addresses or routes that one finding names.
const MOST_NAMED: usize = 8;

pub(super) fn examine(
    report: &mut Report,
    target: &Target,
    caller: &Namespace,
    is_privileged: bool,
    options: &Options,
) -> Result<(), Failure> {
    let (dev, name) = (&target.info().name, shell_quote::link(&target.info().name));
    if link_name::check(dev).is_err() {
        return Err(Failure::refused(
            "commands cannot use this name; rename it with `ip link set`",
        ));
    }
    let saved @ Saved { settings, netns, config, .. } = &store::load(target.files())
        .map_err(|_| Failure::refused("its saved state is damaged, or is from a later ibtun"))?;
    let ibtun =
        options.netns.as_deref().map_or("ibtun".into(), |it| format!("ibtun -n {}", quoted(it)));
    let pid = target.client().pid()?;

    if is_privileged {
        super::files::check(report, dev, saved, target.files().owner());
    }

    let own = target.home()?;
    let here = options.netns.as_deref().map_or_else(Namespace::current, Namespace::open);
    let here = here.map_err(Failure::namespace("."))?;
    let home = own.as_ref().unwrap_or(if netns.is_some() { caller } else { &here });
    report.set_cure_namespace(Some(home), caller);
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
            daemon::silent(report, dev, pid);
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
                    format!("ibtun link add {} netns {}", shell_quote::new_link(dev), quoted(netns))
                }
                None => format!("{ibtun} link add {}", shell_quote::new_link(dev)),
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
    if let Some(limit) = status.out_of_descriptors {
        daemon::out_of_descriptors(report, dev, pid.unwrap_or(status.pid), limit);
        // Every handshake would fail, and the peers would be blamed.
        return Ok(());
    }
    host::locked_memory_of_daemon(report, &status);
    if let Some(why) = &status.waiting_for {
        // The cause has its own finding, or else names its cure.
        report.add(Status::Fault, "link", format!("{dev} has no carrier: {why}"), None, None);
    } else if !target.info().is_up() {
        report.fault("link", format!("{dev} is down"), format!("{ibtun} link set {name} up"));
    } else {
        report.ok("link", format!("{dev} is up, with the daemon {}", status.pid));
        rails::running(report, dev, &status, &format!("{ibtun} link restart {name}"));
        derived::examine(report, dev, &status, &format!("{ibtun} link set {name}"));
        report.set_cure_namespace(Some(&here), caller);
        missing_items(report, target, saved, &format!("{ibtun} link set {name}"))?;
        super::policy::rules(report, target.info(), &status)?;
        report.set_cure_namespace(Some(home), caller);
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

/// What the link was given and its device lacks. `set` is how a command that changes it begins.
fn missing_items(
    report: &mut Report,
    target: &Target,
    saved: &Saved,
    set: &str,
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
    if let Some(bridge) = target.info().bridge.filter(|_| settings.networks().next().is_some()) {
        let bridge = netlink.link(bridge).map_err(&unlisted)?.map(|it| it.name).unwrap_or_default();
        let message = format!(
            "{dev} is a port of {bridge}, which takes all of its frames, so its own addresses are of no \
             use. Give them to {bridge} instead"
        );
        // The bridge gets them first, so that the host never loses them.
        let give = |net| format!("ip address replace {net} dev {} && ", quoted(&bridge));
        let given: String = settings.address.iter().chain(&saved.taken).map(give).collect();
        report.fault("address", message, format!("{given}{set} address none subnet none"));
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
            && let Some(turn_on) = ipv6_cure(dev)
        {
            message += "; IPv6 is off";
            cure = format!("{turn_on} && {cure}");
        }
        report.fault(check, message, cure);
    }
    Ok(())
}

/// The command that turns IPv6 on for a device in this thread's namespace, if it is off.
fn ipv6_cure(dev: &str) -> Option<String> {
    let key = format!("net/ipv6/conf/{dev}/disable_ipv6");
    let is_off = std::fs::read_to_string(format!("/proc/sys/{key}")).ok()?.trim() != "0";
    is_off.then(|| format!("sysctl -w {}", quoted(&format!("{key}=0"))))
}
