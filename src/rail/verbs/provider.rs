//! The differences between providers that cannot be queried from the device.
//!
//! The limits, the transport and support for an SRQ are queried from the device. For all other
//! differences, every provider is treated like the strictest one. `docs/adapters.md` lists them.

use std::ops::RangeInclusive;

pub(super) struct Provider {
    /// The provider's name in rdma-core.
    pub name: &'static str,
    /// Whether the host's CPUs do the adapter's work.
    pub is_software: bool,
    /// Why `receive auto` avoids a shared receive queue that the device offers.
    pub srq_defect: Option<&'static str>,
}

/// The devices that a provider drives.
struct ProviderRow {
    /// PCI vendor ids or IEEE company ids. Some kernel drivers report one kind, and some the other.
    vendors: &'static [u32],
    parts: &'static [RangeInclusive<u32>],
    provider: Provider,
}

const ANY_PART: &[RangeInclusive<u32>] = &[0..=u32::MAX];
const MELLANOX: &[u32] = &[0x02c9, 0x15b3];
/// The company id of Omni-Path adapters, and of the InfiniBand adapters that preceded them.
const OMNI_PATH: &[u32] = &[0x1175];

const fn hardware(name: &'static str) -> Provider {
    Provider { name, is_software: false, srq_defect: None }
}

const fn software(name: &'static str) -> Provider {
    Provider { name, is_software: true, srq_defect: None }
}

/// The first matching row applies.
static TABLE: [ProviderRow; 18] = [
    // The library is fixed in rdma-core 64 and on some stable branches. A program cannot tell which
    // version it has, so the defect is assumed.
    ProviderRow {
        vendors: &[0x14e4],
        parts: ANY_PART,
        provider: Provider {
            srq_defect: Some("most versions of its library crash when a QP on an SRQ fails"),
            ..hardware("bnxt_re")
        },
    },
    ProviderRow { vendors: &[0x1425], parts: ANY_PART, provider: hardware("cxgb4") },
    ProviderRow { vendors: &[0x1d0f], parts: ANY_PART, provider: hardware("efa") },
    ProviderRow { vendors: &[0x1ded], parts: ANY_PART, provider: hardware("erdma") },
    ProviderRow { vendors: OMNI_PATH, parts: &[0x24f0..=0x24f1], provider: hardware("hfi1verbs") },
    ProviderRow { vendors: OMNI_PATH, parts: ANY_PART, provider: hardware("ipathverbs") },
    ProviderRow { vendors: &[0x19e5], parts: ANY_PART, provider: hardware("hns") },
    ProviderRow { vendors: &[0x1dd8], parts: ANY_PART, provider: hardware("ionic") },
    ProviderRow { vendors: &[0x8086], parts: ANY_PART, provider: hardware("irdma") },
    ProviderRow { vendors: &[0x1414], parts: ANY_PART, provider: hardware("mana") },
    ProviderRow {
        vendors: MELLANOX,
        parts: &[0x5a44..=0x5a44, 0x5e8c..=0x5e8c, 0x6274..=0x6282],
        provider: hardware("mthca"),
    },
    ProviderRow {
        vendors: MELLANOX,
        parts: &[0x1002..=0x1010, 0x6340..=0x676e],
        provider: hardware("mlx4"),
    },
    ProviderRow { vendors: MELLANOX, parts: ANY_PART, provider: hardware("mlx5") },
    ProviderRow { vendors: &[0x10df], parts: ANY_PART, provider: hardware("ocrdma") },
    ProviderRow { vendors: &[0x1077], parts: ANY_PART, provider: hardware("qedr") },
    ProviderRow { vendors: &[0x15ad], parts: ANY_PART, provider: hardware("vmw_pvrdma") },
    ProviderRow { vendors: &[0xff_ffff], parts: ANY_PART, provider: software("rxe") },
    ProviderRow { vendors: &[0x62_6d74], parts: ANY_PART, provider: software("siw") },
];

static UNKNOWN: Provider = hardware("unknown");

impl Provider {
    /// The provider of the device with these ids from `ibv_query_device`.
    pub(super) fn of(vendor_id: u32, vendor_part_id: u32) -> &'static Self {
        let matches = |row: &&ProviderRow| {
            row.vendors.contains(&vendor_id)
                && row.parts.iter().any(|parts| parts.contains(&vendor_part_id))
        };
        TABLE.iter().find(matches).map_or(&UNKNOWN, |row| &row.provider)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_part_id_distinguishes_the_providers_of_one_vendor() {
        let mellanox = [0x6278, 0x673c, 0x1007, 0x1011, 0xa2dc];
        let names = mellanox.map(|part| Provider::of(0x02c9, part).name);
        assert_eq!(names, ["mthca", "mlx4", "mlx4", "mlx5", "mlx5"]);
        let names = [0x24f0, 0x7322].map(|part| Provider::of(0x1175, part).name);
        assert_eq!(names, ["hfi1verbs", "ipathverbs"]);
    }

    #[test]
    fn an_unknown_device_is_treated_as_hardware_without_defects() {
        let Provider { name, is_software, srq_defect } = Provider::of(0, 0);
        assert_eq!((*name, *is_software, *srq_defect), ("unknown", false, None));
    }

    #[test]
    fn every_provider_has_a_row_in_the_manual() {
        let manual = include_str!("../../../docs/adapters.md");
        for ProviderRow { provider, .. } in &TABLE {
            assert!(manual.contains(&format!("\n| `{}` |", provider.name)), "{}", provider.name);
        }
    }
}
