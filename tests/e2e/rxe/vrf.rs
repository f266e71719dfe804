//! A link in a VRF. That needs a kernel module that the guest has.

use crate::lab::Lab;
use crate::native::policy::{Datagram, Site, from};

#[test]
#[ignore = "needs a guest, for VRFs"]
fn a_link_in_a_vrf_uses_its_table_and_a_leaked_route_must_agree_with_it() {
    let lab = Lab::new();
    let site = Site::new(&lab);
    site.change(
        "sysctl -w net.ipv6.conf.ibt0.keep_addr_on_down=1
         ip link add blue up type vrf table 10; ip link set ibt0 master blue",
    );
    site.change_both(
        "route add $far via ${net}3 dev ibt0 table 10
         rule add pref 40000 table 100; route add $far via ${net}2 dev ibt0 onlink table 100
         route add $far dev other",
    );
    let datagram = Datagram { device: Some("blue"), ..from(0) };
    site.expect(datagram, Some(3));
    site.change_both("route del $far dev other");
    site.expect(datagram, None);
}
