//! Runs all checks of one link in order, and checks its state and its rails.

use std::net::SocketAddr;
use std::sync::OnceLock;

use super::report::Report;
use super::{certificates, daemon, files, ip_config, memlock, peers, underlay};
use crate::api::{LinkStatus, RailStatus};
use crate::cli::grammar::Options;
use crate::cli::target::Target;
use crate::config::{FabricChoice, Saved, Settings, credentials, link_name, store};
use crate::netdev::{Namespace, Port};
use crate::rail::FabricKind;
use crate::util::error::Failure;
use crate::util::shell_quote::{self, quoted};

/// What the checks of one link know about it.
pub(super) struct CheckedLink<'a> {
    pub target: &'a Target,
    /// The name of the link's device.
    pub dev: &'a str,
    pub saved: &'a Saved,
    /// The settings in the saved state.
    pub settings: &'a Settings,
    /// The start of an `ibtun` command in the link's namespace, such as `ibtun -n blue`.
    pub ibtun: String,
    /// The namespace in which the daemon runs. The link's device may be in another.
    pub daemon_namespace: &'a Namespace,
    /// The link's ports, which are in the daemon's namespace.
    pub ports: Vec<Port>,
    /// The answer of [`Self::presents_no_key_yet`], which is kept because deriving keys is slow.
    presents_no_key: OnceLock<bool>,
}

impl CheckedLink<'_> {
    /// The command `ibtun link VERB` for this link.
    pub(super) fn command(&self, verb: &str) -> String {
        format!("{} link {verb} {}", self.ibtun, shell_quote::link(self.dev))
    }

    /// Whether the link has no certificate and its key file begins with `none`, as in the first step
    /// of introducing a key.
    pub(super) fn presents_no_key_yet(&self) -> bool {
        *self.presents_no_key.get_or_init(|| {
            credentials::read_for_probe(self.settings)
                .is_ok_and(|it| it.certificate().is_none() && it.keys().first() == Some(&None))
        })
    }

    /// The port that most likely reaches an endpoint.
    pub(super) fn port_toward(&self, to: SocketAddr) -> Option<&Port> {
        let rank = |it: &&Port| (it.address.addr() != to.ip(), !it.address.contains(&to.ip()));
        self.ports.iter().min_by_key(rank)
    }

    /// The link's own endpoint on the port that most likely reaches `to`.
    pub(super) fn endpoint_toward(&self, to: SocketAddr) -> SocketAddr {
        let own = self.settings.endpoint();
        self.port_toward(to).map_or(own, |port| SocketAddr::new(port.address.addr(), own.port()))
    }
}

/// Checks a link that is in this thread's namespace.
pub(super) fn check(
    report: &mut Report,
    target: &Target,
    caller: &Namespace,
    is_privileged: bool,
    options: &Options,
) -> Result<(), Failure> {
    let dev = target.info().name.as_str();
    if link_name::check(dev).is_err() {
        return Err(Failure::refused(
            "ibtun's commands cannot use this device name; rename it with `ip link set`",
        ));
    }
    let saved = &store::load(target.files()).map_err(|_| {
        Failure::refused("its saved state is damaged, or was written by a newer version of ibtun")
    })?;
    let settings = &saved.settings;
    let pid = target.client().pid()?;
    if is_privileged {
        files::check(report, dev, saved, target.files().owner());
    }

    let known_namespace = target.daemon_namespace()?;
    let netns = options.netns.as_deref();
    let device_namespace = netns.map_or_else(Namespace::current, Namespace::open);
    let device_namespace = device_namespace.map_err(Failure::namespace("."))?;
    // If the daemon's namespace is not known, assume the one in which it would be started.
    let assumed = if saved.netns.is_some() { caller } else { &device_namespace };
    let daemon_namespace = known_namespace.as_ref().unwrap_or(assumed);
    report.set_fix_namespace(Some(daemon_namespace), caller);
    let ports = daemon_namespace.within(|| Ok(underlay::check_ports(report, settings)));
    let ports = ports.map_err(Failure::cannot("enter the daemon's namespace"))??;

    let ibtun = netns.map_or("ibtun".into(), |it| format!("ibtun -n {}", quoted(it)));
    let link = CheckedLink {
        target,
        dev,
        saved,
        settings,
        ibtun,
        daemon_namespace,
        ports,
        presents_no_key: OnceLock::new(),
    };
    let Some(status) = daemon::check(report, &link, pid)? else { return Ok(()) };
    files::check_daemon(report, dev, &status);
    memlock::check_daemon(report, &status);
    certificates::check_daemon(report, &link, &status)?;
    if let Some(why) = &status.waiting_for {
        // There is no fix here. Either the cause has its own finding, or `why` says what to do.
        report.fault("link", format!("{dev} has no carrier: {why}"));
        return Ok(());
    }
    if !target.info().is_up() {
        let message = format!("{dev} is down, so it carries no traffic");
        report.fault_with_fix("link", message, format!("{} up", link.command("set")));
        return Ok(());
    }
    report.ok("link", format!("{dev} is up, and its daemon is process {}", status.pid));
    check_rails(report, &link, &status);

    report.set_fix_namespace(Some(&device_namespace), caller);
    ip_config::check(report, &link, &status)?;
    report.set_fix_namespace(Some(daemon_namespace), caller);
    if is_privileged {
        peers::check(report, &link, &status)?;
        // This comes last, because the handshakes above show each peer's certificate.
        certificates::check_neighbours(report, &link)?;
    }
    Ok(())
}

fn check_rails(report: &mut Report, link: &CheckedLink<'_>, status: &LinkStatus) {
    let dev = link.dev;
    for warning in status.rails.iter().filter_map(RailStatus::warning) {
        report.fault("rail", format!("{dev}: {warning}"));
    }
    if status.settings.fabric == FabricChoice::Auto
        && status.rails.iter().all(|rail| rail.fabric == FabricKind::Tcp)
    {
        let message = format!("{dev} uses only tcp, because none of its ports has an RDMA device");
        report.note("fabric", message);
    }
}

/// One of a link's counters, or zero if the daemon does not report it.
pub(super) fn counter(status: &LinkStatus, group: &str, name: &str) -> u64 {
    let group = status.counters.iter().find(|(it, _)| it == group);
    group.and_then(|(_, numbers)| numbers.get(name)?.as_u64()).unwrap_or(0)
}
