//! `link showconf`: the config file that brings a link back, or the reason why there is none.

use std::collections::BTreeSet;
use std::path::Path;

use super::options::Options;
use super::target::{Target, netlink};
use super::warnings;
use crate::config::{Saved, file, store};
use crate::netdev::{Inventory, Item, Namespace};
use crate::util::failure::Failure;

pub(super) fn run(name: &str, options: &Options) -> Result<String, Failure> {
    let target = Target::named(name)?;
    let mut saved = store::load(target.files())?;
    let impossible = |why| Failure::refused(format!("no config file can bring {name} back: {why}"));
    saved.netns = saved.netns.as_deref().map(lasting_namespace).transpose().map_err(impossible)?;
    if let Some(path) = saved.settings.key_file.as_deref().filter(|it| is_of_a_process(it)) {
        return Err(impossible(format!(
            "its key file {path:?} lasts only as long as a process; give it a `key-file` that stays"
        )));
    }
    // Whoever has made an adopted device also configures it.
    if !saved.settings.adopt {
        let (netlink, index) = (netlink()?, target.info().index);
        let unlisted = Failure::cannot("list the addresses and routes");
        let inventory = Inventory::read(&netlink, index).map_err(&unlisted)?;
        add_inventory(&mut saved, inventory).map_err(impossible)?;
        let has_proxies = !netlink.proxies(index).map_err(&unlisted)?.is_empty();
        warn_of_surroundings(&target, has_proxies);
    }
    let write = if options.brief { file::write_briefly } else { file::write };
    let text = write(&saved).map_err(Failure::refused)?;
    file::parse(&text, Path::new("the file")).map_err(|failure| impossible(failure.message))?;
    Ok(text)
}

/// Adds what has been given to the device with `ip`.
fn add_inventory(saved: &mut Saved, inventory: Inventory) -> Result<(), String> {
    let unfit = |what: &str| {
        format!(
            "its {what}, and a config file holds only plain addresses and routes with one gateway; \
             delete that while you save the link, and put it into the host's network configuration"
        )
    };
    if let Some(special) = inventory.special.first() {
        return Err(unfit(special));
    }
    let (known, mut seen) = (BTreeSet::from_iter(saved.items()), BTreeSet::new());
    for item in inventory.items {
        match item {
            Item::Address(_) if known.contains(&item) => {}
            Item::Address(address) => saved.settings.address.push(address),
            Item::Route(prefix, _) if !seen.insert(prefix) => {
                return Err(unfit(&format!("route to {prefix} has several gateways")));
            }
            Item::Route(prefix, gateway) => _ = saved.routes.insert(prefix, gateway),
        }
    }
    Ok(())
}

/// These belong to the configuration of the bridge or of the containers, and not to the link's.
fn warn_of_surroundings(target: &Target, has_proxies: bool) {
    let parts = [
        (target.info().bridge.is_some(), "the link's place in its bridge"),
        (has_proxies, "the proxy entries that `ip neigh show proxy` lists"),
    ];
    let warning = |(_, what)| format!("the file does not hold {what}; set that up separately");
    warnings::print(&parts.into_iter().filter(|it| it.0).map(warning).collect::<Vec<_>>());
}

/// A way to name this thread's namespace that does not depend on a process.
fn lasting_namespace(given: &str) -> Result<String, String> {
    let here = Namespace::current().map_err(|error| error.to_string())?.identity();
    let is_lasting = |which: &String| {
        Namespace::open(which).is_ok_and(|namespace| {
            namespace.identity() == here && !namespace.path().is_some_and(is_of_a_process)
        })
    };
    [given.to_owned()].into_iter().chain(Namespace::names()).find(is_lasting).ok_or_else(|| {
        format!(
            "its namespace is known only as {given:?}, which lasts only as long as a process; \
             name the namespace with `ip netns attach NAME PID`"
        )
    })
}

fn is_of_a_process(path: &Path) -> bool {
    ["/proc", "/dev/fd", "/dev/stdin"].iter().any(|prefix| path.starts_with(prefix))
}
