//! VLANs on a link in Ethernet mode. They need a kernel module that the guest has.

use crate::lab::{Lab, fabric};
use crate::native::ethernet::{ETHERNET, has_sent_super_packets};

#[test]
#[ignore = "needs a guest, for VLANs"]
fn a_vlan_has_its_own_addresses_and_its_super_packets_cross_whole() {
    for fabric in ["tcp".into(), fabric()] {
        let lab = Lab::new();
        let settings =
            ["on", "off"].map(|it| format!("fabric {fabric} {ETHERNET} mtu 1500 offload {it}"));
        let [a, b] = lab.mesh(settings.each_ref().map(String::as_str));
        for node in [&a, &b] {
            node.run(&format!(
                "ip link add name tagged link ibt0 up type vlan id 7; ip address add 10.7.0.{}/24 dev tagged",
                node.n
            ));
        }
        a.reaches_address("-M do -s 1472 10.7.0.2");
        a.iperf(&b, "-c 10.7.0.2 --bytes 4M");
        has_sent_super_packets(&a);
        assert_eq!([b.count("drops", "bad_offload"), b.count("drops", "too_big")], [0, 0]);
        assert!(a.ibtun("fdb").contains(" vlan 7 dst 198.51.100.2"));
    }
}
