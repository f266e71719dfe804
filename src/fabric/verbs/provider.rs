//! What differs between providers.

pub(super) struct Provider {
    pub name: &'static str,
    /// Whether the host's CPUs do the adapter's work.
    pub is_software: bool,
    /// Why `receive auto` avoids its shared receive queue.
    pub srq_defect: Option<&'static str>,
}

impl Provider {
    /// The provider of a device with these ids.
    pub(super) fn of(vendor_id: u32, _vendor_part_id: u32) -> &'static Self {
        match vendor_id {
            0xff_ffff => &Self { name: "rxe", is_software: true, srq_defect: None },
            0x62_6d74 => &Self { name: "siw", is_software: true, srq_defect: None },
            0x14e4 => &Self {
                name: "bnxt_re",
                is_software: false,
                srq_defect: Some("it crashes in polling a halted connection of a shared queue"),
            },
            _ => &Self { name: "unknown", is_software: false, srq_defect: None },
        }
    }
}
