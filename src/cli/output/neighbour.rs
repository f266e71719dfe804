//! The rows of `neigh show` and `fdb show`, in the formats of `ip neigh` and `bridge fdb`.

use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use super::{Row, optional, state_name};
use crate::api::FdbEntry;
use crate::cli::grammar::Options;
use crate::control::{NeighbourState, NeighbourView};

pub(in crate::cli) fn neighbour_row(dev: &str, neighbour: &NeighbourView) -> Row {
    let NeighbourView { dst, lladdr, others, state } = neighbour;
    let lladdrs = [lladdr.as_slice(), others].concat();
    let mut row = Row::new(neighbour_line(dev, *dst, &lladdrs, *state));
    row.keys(json!({"dst": dst, "dev": dev, "lladdr": lladdr, "state": [state]}));
    if lladdrs.len() > 1 {
        row.keys(json!({"lladdrs": lladdrs}));
    }
    row
}

/// The text of a neighbour entry, which `monitor` prints too.
pub(super) fn neighbour_line(
    dev: &str,
    dst: IpAddr,
    lladdrs: &[SocketAddr],
    state: NeighbourState,
) -> String {
    let lladdrs: Vec<_> = lladdrs.iter().map(|lladdr| format!(" lladdr {lladdr}")).collect();
    format!("{dst} dev {dev}{} {}", lladdrs.concat(), state_name(&state))
}

pub(in crate::cli) fn fdb_row(dev: &str, entry: &FdbEntry, options: &Options) -> Row {
    let mac = entry.mac;
    let dst = entry.endpoint.ip();
    let port = entry.endpoint.port();
    let vlan = (entry.vlan != 0).then_some(entry.vlan);
    let updated = options.statistics.then_some(entry.age);
    let mut row = Row::new(format!(
        "{mac} dev {dev}{} dst {dst} port {port}{}",
        optional(" vlan ", vlan),
        optional(" updated ", updated),
    ));
    row.keys(json!({
        "mac": mac, "ifname": dev, "vlan": vlan, "dst": dst, "port": port, "updated": updated,
    }));
    row
}
