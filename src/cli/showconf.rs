//! `link showconf`: prints a config file that recreates a link, or says why no file can.

use std::collections::BTreeSet;
use std::path::Path;

use super::grammar::Options;
use super::target::{Target, netlink};
use crate::cli::output::print_warnings;
use crate::config::{Saved, Setting, file, store};
use crate::netdev::{IpConfigItem, Namespace, StaticIpConfig};
use crate::util::error::Failure;

pub(super) fn run(name: &str, options: &Options) -> Result<String, Failure> {
    let target = Target::named(name)?;
    let mut saved = store::load(target.files())?;
    let impossible = |why| Failure::refused(format!("no config file can recreate {name}: {why}"));
    saved.netns = saved.netns.as_deref().map(lasting_namespace).transpose().map_err(impossible)?;
    for setting in Setting::all().filter(|setting| setting.is_file()) {
        let paths = saved.settings.values_of(setting);
        if let Some(path) = paths.iter().find(|path| is_tied_to_a_process(Path::new(path))) {
            return Err(impossible(format!(
                "its `{}` {path:?} lasts only as long as a process; set it to a permanent file",
                setting.name
            )));
        }
    }
    // The addresses and routes of an adopted device belong to whoever created it, so they are left out.
    if !saved.settings.adopt {
        let (netlink, index) = (netlink()?, target.info().index);
        let unlisted = Failure::cannot("list the addresses and routes");
        let inventory = StaticIpConfig::read(&netlink, index).map_err(&unlisted)?;
        add_inventory(&mut saved, inventory).map_err(impossible)?;
        let has_proxies = !netlink.proxies(index).map_err(&unlisted)?.is_empty();
        warn_of_omissions(&target, has_proxies);
    }
    let write = if options.brief { file::write_briefly } else { file::write };
    let text = write(&saved).map_err(Failure::refused)?;
    file::parse(&text, Path::new("the file")).map_err(|failure| impossible(failure.message))?;
    Ok(text)
}

/// Adds the addresses and routes that were put on the device with `ip`.
fn add_inventory(saved: &mut Saved, inventory: StaticIpConfig) -> Result<(), String> {
    let unfit = |what: &str| {
        format!(
            "its {what}, but a config file holds only plain addresses and routes with one gateway; \
             delete it before you run this command, and move it to the host's network configuration"
        )
    };
    if let Some(special) = inventory.special.first() {
        return Err(unfit(special));
    }
    let (known, mut seen) = (BTreeSet::from_iter(saved.items()), BTreeSet::new());
    for item in inventory.items {
        match item {
            IpConfigItem::Address(_) if known.contains(&item) => {}
            IpConfigItem::Address(address) => saved.settings.address.push(address),
            IpConfigItem::Route(prefix, _) if !seen.insert(prefix) => {
                return Err(unfit(&format!("route to {prefix} has several gateways")));
            }
            IpConfigItem::Route(prefix, gateway) => _ = saved.routes.insert(prefix, gateway),
        }
    }
    Ok(())
}

/// Warns about what the file leaves out because it is part of the configuration of a bridge or of
/// containers.
fn warn_of_omissions(target: &Target, has_proxies: bool) {
    let mut omitted = Vec::new();
    if target.info().bridge.is_some() {
        omitted.push("the link's place in its bridge");
    }
    if has_proxies {
        omitted.push("the proxy entries that `ip neigh show proxy` lists");
    }
    let warning = |what| format!("the file does not hold {what}; set that up separately");
    print_warnings(&omitted.into_iter().map(warning).collect::<Vec<_>>());
}

/// Finds a name for this thread's namespace that stays valid when any process ends.
fn lasting_namespace(given: &str) -> Result<String, String> {
    let here = Namespace::current().map_err(|error| error.to_string())?.identity();
    let is_lasting = |which: &String| {
        Namespace::open(which).is_ok_and(|namespace| {
            namespace.identity() == here && !namespace.path().is_some_and(is_tied_to_a_process)
        })
    };
    [given.to_owned()].into_iter().chain(Namespace::names()).find(is_lasting).ok_or_else(|| {
        format!(
            "its namespace is known only as {given:?}, which lasts only as long as a process; \
             name the namespace with `ip netns attach NAME PID`"
        )
    })
}

fn is_tied_to_a_process(path: &Path) -> bool {
    ["/proc", "/dev/fd", "/dev/stdin"].iter().any(|prefix| path.starts_with(prefix))
}
