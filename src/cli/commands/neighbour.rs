//! The commands for the two tables that map an address to a peer: `neigh` for IP addresses, and
//! `fdb` for the MAC addresses that a link learns in Ethernet mode.

use std::net::IpAddr;

use crate::api::{FdbEntry, Request};
use crate::cli::grammar::Options;
use crate::cli::output::neighbour::{fdb_row, neighbour_row};
use crate::cli::output::{Row, render};
use crate::cli::target::Target;
use crate::config::{HostTable, store};
use crate::control::{NeighbourState, NeighbourView};
use crate::packet::Mode;
use crate::util::error::Failure;

/// `neigh show`: lists all neighbours of these links, or those with the address `only`.
pub(in crate::cli) fn show(
    targets: &[Target],
    only: Option<IpAddr>,
    options: &Options,
) -> Result<String, Failure> {
    let mut rows = Vec::new();
    for target in targets {
        rows.extend(target.skip_on_error(query_rows(target, only, options))?.unwrap_or_default());
    }
    Ok(render(rows, options))
}

/// `neigh get`: shows one neighbour, and fails if it does not exist.
pub(in crate::cli) fn get(
    target: &Target,
    address: IpAddr,
    options: &Options,
) -> Result<String, Failure> {
    let rows = query_rows(target, Some(address), options)?;
    if rows.is_empty() {
        return Err(Failure::no_neighbour(&target.info().name, address));
    }
    Ok(render(rows, options))
}

fn query_rows(
    target: &Target,
    only: Option<IpAddr>,
    options: &Options,
) -> Result<Vec<Row>, Failure> {
    let mut neighbours = match target.ask_for_listing(&Request::ShowNeighbours)? {
        Some(neighbours) => neighbours,
        None => saved_neighbours(target)?,
    };
    neighbours.retain(|entry| only.map_or(options.wants(entry.dst), |only| only == entry.dst));
    Ok(neighbours.iter().map(|entry| neighbour_row(&target.info().name, entry)).collect())
}

/// The permanent neighbours in the saved state, for a link that has no daemon to ask.
fn saved_neighbours(target: &Target) -> Result<Vec<NeighbourView>, Failure> {
    let saved = store::load(target.files())?;
    let mut neighbours = Vec::new();
    for (dst, lladdr) in HostTable::default().neighbours(&saved) {
        neighbours.push(NeighbourView {
            dst,
            lladdr: Some(lladdr.first),
            others: lladdr.others,
            state: NeighbourState::Permanent,
        });
    }
    Ok(neighbours)
}

/// `fdb show`: lists the learned MAC addresses of the named link, or of all links.
pub(in crate::cli) fn show_fdb(name: Option<&str>, options: &Options) -> Result<String, Failure> {
    let mut rows = Vec::new();
    for target in select_ethernet_links(name)? {
        let mut entries: Vec<FdbEntry> =
            target.ask_for_listing(&Request::ShowFdb)?.unwrap_or_default();
        entries.retain(|entry| options.wants(entry.endpoint.ip()));
        entries.sort_by_key(|entry| (entry.endpoint, entry.vlan, entry.mac));
        rows.extend(entries.iter().map(|entry| fdb_row(&target.info().name, entry, options)));
    }
    Ok(render(rows, options))
}

/// `fdb flush`: removes the learned MAC addresses of the named link, or of all links.
pub(in crate::cli) fn flush_fdb(name: Option<&str>) -> Result<(), Failure> {
    for target in select_ethernet_links(name)? {
        // A link without a daemon has no entries, so that is not an error.
        target.ask::<()>(&Request::FlushFdb)?;
    }
    Ok(())
}

/// The named link, which must be in Ethernet mode, or without a name all links in that mode.
fn select_ethernet_links(name: Option<&str>) -> Result<Vec<Target>, Failure> {
    let mut targets = Vec::new();
    for target in Target::select(name)? {
        let Some(saved) = target.skip_on_error(store::load(target.files()))? else { continue };
        if saved.settings.mode == Mode::Ethernet {
            targets.push(target);
        } else if let Some(name) = name {
            return Err(Failure::refused(format!(
                "{name} is in `mode ip`, so it learns no MAC addresses; use `ibtun neigh show`"
            )));
        }
    }
    Ok(targets)
}
