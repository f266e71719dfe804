//! `neigh show` and `neigh get`.

use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use super::options::Options;
use super::output::{Row, render, word};
use super::target::Target;
use crate::api::Request;
use crate::config::{Directory, store};
use crate::control::{Lladdr, NeighbourState, NeighbourView};
use crate::util::failure::Failure;

pub(super) fn text(dev: &str, dst: IpAddr, lladdrs: &[SocketAddr], state: &str) -> String {
    let lladdrs: Vec<_> = lladdrs.iter().map(|lladdr| format!(" lladdr {lladdr}")).collect();
    format!("{dst} dev {dev}{} {state}", lladdrs.concat())
}

fn rows(target: &Target, only: Option<IpAddr>, options: &Options) -> Result<Vec<Row>, Failure> {
    let dev = &target.info().name;
    let listed = |(dst, Lladdr { first, others })| NeighbourView {
        dst,
        lladdr: Some(first),
        others,
        state: NeighbourState::Permanent,
    };
    let saved = || store::load(target.files()).map(|it| Directory::default().neighbours(&it));
    let mut neighbours: Vec<NeighbourView> = match target.survey(&Request::ShowNeighbours)? {
        Some(neighbours) => neighbours,
        None => saved()?.into_iter().map(listed).collect(),
    };
    neighbours.retain(|it| only.map_or(options.wants(it.dst), |only| only == it.dst));
    let row = |NeighbourView { dst, lladdr, others, state }| {
        let all = [lladdr.as_slice(), &others].concat();
        let mut row = Row::new(text(dev, dst, &all, &word(&state)));
        row.keys(json!({"dst": dst, "dev": dev, "lladdr": lladdr, "state": [state]}));
        if all.len() > 1 {
            row.keys(json!({"lladdrs": all}));
        }
        row
    };
    Ok(neighbours.into_iter().map(row).collect())
}

pub(super) fn show(
    targets: &[Target],
    only: Option<IpAddr>,
    options: &Options,
) -> Result<String, Failure> {
    let rows = targets.iter().map(|target| target.tolerate(rows(target, only, options)));
    let rows = rows.filter_map(Result::transpose).collect::<Result<Vec<_>, _>>()?;
    Ok(render(rows.into_iter().flatten().collect(), options))
}

pub(super) fn get(target: &Target, address: IpAddr, options: &Options) -> Result<String, Failure> {
    let rows = Some(rows(target, Some(address), options)?).filter(|rows| !rows.is_empty());
    Ok(render(rows.ok_or_else(|| Failure::no_neighbour(&target.info().name, address))?, options))
}
