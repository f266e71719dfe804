//! `fdb show`: the learnt MAC addresses, in the words of `bridge fdb`.

use serde_json::json;

use super::options::Options;
use super::output::{Row, render};
use super::target::Target;
use crate::api::{FdbEntry, Request};
use crate::config::store;
use crate::packet::Mode;
use crate::util::failure::Failure;

/// The link with this name, which must be in Ethernet mode, or all that are.
fn select(name: Option<&str>) -> Result<Vec<Target>, Failure> {
    let mut found = Vec::new();
    for target in Target::select(name)? {
        let Some(saved) = target.tolerate(store::load(target.files()))? else { continue };
        if saved.settings.mode == Mode::Ethernet {
            found.push(target);
        } else if let Some(name) = name {
            return Err(Failure::refused(format!(
                "{name} is in `mode ip`, and learns no MAC addresses; see `ibtun neigh show`"
            )));
        }
    }
    Ok(found)
}

pub(super) fn show(name: Option<&str>, options: &Options) -> Result<String, Failure> {
    let mut rows = Vec::new();
    for target in select(name)? {
        let mut entries: Vec<FdbEntry> = target.survey(&Request::ShowFdb)?.unwrap_or_default();
        entries.retain(|entry| options.wants(entry.endpoint.ip()));
        entries.sort_by_key(|entry| (entry.endpoint, entry.vlan, entry.mac));
        rows.extend(entries.iter().map(|entry| row(&target.info().name, entry, options)));
    }
    Ok(render(rows, options))
}

pub(super) fn flush(name: Option<&str>) -> Result<(), Failure> {
    // A link without a daemon has nothing to forget.
    select(name)?.iter().try_for_each(|target| target.ask::<()>(&Request::FlushFdb).map(drop))
}

fn row(dev: &str, &FdbEntry { mac, vlan, endpoint, age }: &FdbEntry, options: &Options) -> Row {
    let (dst, port) = (endpoint.ip(), endpoint.port());
    let (vlan, age) = ((vlan != 0).then_some(vlan), options.statistics.then_some(age));
    let in_vlan = vlan.map(|vlan| format!(" vlan {vlan}")).unwrap_or_default();
    let updated = age.map(|age| format!(" updated {age}")).unwrap_or_default();
    let mut row = Row::new(format!("{mac} dev {dev}{in_vlan} dst {dst} port {port}{updated}"));
    row.keys(json!({
        "mac": mac, "ifname": dev, "vlan": vlan, "dst": dst, "port": port, "updated": age,
    }));
    row
}
