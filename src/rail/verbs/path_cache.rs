//! Caches the InfiniBand paths to known peers, so that reconnecting works while the subnet manager
//! is unavailable.
//!
//! A cached path is used until a failure or a change of the subnet makes it suspect. The next
//! attempt then asks the subnet manager. If no answer comes, the attempt after that uses the cached
//! path again.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use rdma_sys::{ibv_path_data, ibv_path_record, ibv_sa_path_rec};

/// The most paths that one rail keeps.
const MAX_PATHS: usize = 16384;

/// `IBV_PATH_FLAG_GMP`, `_PRIMARY` and `_BIDIRECTIONAL`. The kernel accepts no other combination.
const PATH_FLAGS: u32 = 1 | 1 << 1 | 1 << 3 | 1 << 5;
/// The selector which says that an MTU, a rate or a lifetime is exact.
const EXACTLY: u8 = 2 << 6;

/// The key of a path. The subnet manager's policy may depend on the port number and the `tos`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PathKey {
    pub endpoint: SocketAddr,
    pub tos: u8,
}

/// Where an attempt to connect takes its path from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PathSource {
    Cache,
    /// A lookup that has not been answered yet.
    Lookup,
}

struct CachedPath {
    path: ibv_sa_path_rec,
    is_suspect: bool,
}

#[derive(Default)]
pub(super) struct PathCache(BTreeMap<PathKey, CachedPath>);

impl PathCache {
    /// The path to use without a lookup, given the GID that the destination's address has now.
    pub(super) fn get(&self, to: PathKey, gid: [u8; 16]) -> Option<ibv_path_data> {
        let CachedPath { path, is_suspect } = self.0.get(&to)?;
        // SAFETY: both members of the union are the same 16 bytes of plain data.
        (!is_suspect && unsafe { path.dgid.raw } == gid).then(|| pack(path))
    }

    /// Caches the answer to a lookup.
    pub(super) fn insert(&mut self, to: PathKey, path: ibv_sa_path_rec) {
        if self.0.len() >= MAX_PATHS && !self.0.contains_key(&to) {
            self.0.pop_first();
        }
        self.0.insert(to, CachedPath { path, is_suspect: false });
    }

    /// Records that an attempt failed with a path from this source, so that the next attempt uses
    /// the other source.
    pub(super) fn note_failure(&mut self, to: PathKey, source: PathSource) {
        if let Some(entry) = self.0.get_mut(&to) {
            entry.is_suspect = source == PathSource::Cache;
        }
    }

    /// Marks every path as suspect, because the subnet has been reconfigured.
    pub(super) fn suspect_all(&mut self) {
        for entry in self.0.values_mut() {
            entry.is_suspect = true;
        }
    }
}

/// Converts a path from the format that librdmacm returns to the format that it accepts.
fn pack(path: &ibv_sa_path_rec) -> ibv_path_data {
    let record = ibv_path_record {
        service_id: 0,
        dgid: path.dgid,
        sgid: path.sgid,
        dlid: path.dlid,
        slid: path.slid,
        flowlabel_hoplimit: (u32::from_be(path.flow_label) << 8 | u32::from(path.hop_limit))
            .to_be(),
        tclass: path.traffic_class,
        reversible_numpath: u8::from(path.reversible != 0) << 7 | 1,
        pkey: path.pkey,
        qosclass_sl: u16::from(path.sl).to_be(),
        mtu: EXACTLY | path.mtu,
        rate: EXACTLY | path.rate,
        packetlifetime: EXACTLY | path.packet_life_time,
        preference: 0,
        reserved: [0; 6],
    };
    ibv_path_data { flags: PATH_FLAGS, reserved: 0, path: record }
}
