//! `neigh show` and `neigh get`.

use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use super::output::{Row, render};
use super::{Options, Target};
use crate::daemon::{Failure, Request};

pub(super) fn show(
    targets: &[Target],
    only: Option<IpAddr>,
    options: &Options,
) -> Result<String, Failure> {
    let mut rows = Vec::new();
    for target in targets {
        let dev = &target.info.name;
        let mut neighbours: Vec<(IpAddr, SocketAddr)> =
            match target.ask(&Request::ShowNeighbours)? {
                Some(neighbours) => neighbours,
                None => target.files.load()?.neighbours.into_iter().collect(),
            };
        neighbours.retain(|&(dst, _)| only.map_or(options.wants(dst), |only| only == dst));
        if let (Some(only), []) = (only, &*neighbours) {
            return Err(Failure::no_neighbour(dev, only));
        }
        rows.extend(neighbours.into_iter().map(|(dst, lladdr)| {
            let mut row = Row::default();
            row.text = format!("{dst} dev {dev} lladdr {lladdr} PERMANENT");
            row.keys(json!({"dst": dst, "dev": dev, "lladdr": lladdr, "state": ["PERMANENT"]}));
            row
        }));
    }
    Ok(render(rows, options))
}
