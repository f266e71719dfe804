//! An active-backup bond as the underlay. These tests need a guest, for Soft-RoCE and for bonds.

use crate::lab::{Lab, Node, Probe, until};

/// A bond of two ports, each with an RDMA device of its own, and the first active.
struct Bond<'a> {
    lab: &'a Lab,
    name: String,
    ports: [String; 2],
}

impl<'a> Bond<'a> {
    /// `stack` makes the device `$top` on `$bond`, which gets the addresses of links 1 and 2.
    fn new(lab: &'a Lab, stack: &str) -> Self {
        let [name, first, second] = ["b", "p", "q"].map(|it| format!("{}{it}", lab.wire));
        let bond = Self { lab, name, ports: [first, second] };
        lab.sh.run(&format!(
            "bond={}; top=${{bond}}t
             ip link add $bond mtu 9000 up type bond mode active-backup miimon 100
             for port in {}; do
                 ip link add $port type dummy; ip link set $port master $bond
                 rdma link add $port type rxe netdev $port
             done
             {stack}
             for n in 1 2; do ip address add 192.0.2.$n/24 dev $top; done",
            bond.name,
            bond.ports.join(" ")
        ));
        bond
    }

    fn links(&self, settings: &str) -> [Node<'a>; 2] {
        let settings = [1, 2].map(|n| format!("local 192.0.2.{n} {settings}"));
        self.lab.mesh(settings.each_ref().map(String::as_str))
    }

    /// Makes this port the active one, and leaves the bond's MAC address as it is.
    fn choose(&self, port: &str) {
        self.lab.sh.run(&format!("ip link set {} type bond active_slave {port}", self.name));
    }

    /// Waits for one, and mends the RDMA device of either link if that has jammed.
    fn awaits_ping(&self, a: &Node<'_>, b: &Node<'_>) {
        until("a ping", || {
            for link in [a, b] {
                if let Some(port) = link.status()["rdma_device"].as_str()
                    && self.lab.mend_rdma_device(port)
                {
                    println!("Soft-RoCE had jammed on {port}");
                }
            }
            self.lab.sh.attempt(&a.inside(&format!("ping -c 1 -w 1 {}", b.address()))).0 == 0
        });
    }

    /// Checks that the links go over to each port in turn: when told to, and when the cable is cut.
    fn is_followed_by(&self, [a, b]: &[Node<'_>; 2]) {
        let (probe, workers) = (Probe::start(a, b), a.workers());
        let arrives_at = |port: &str| {
            until(port, || [a, b].iter().all(|link| link.status()["rdma_device"] == port));
            self.awaits_ping(a, b);
            probe.flows();
            b.reaches(a);
        };
        let [first, second] = &self.ports;
        probe.flows();
        for port in [second, first] {
            self.choose(port);
            arrives_at(port);
        }
        self.lab.sh.run(&format!("ip link set {first} carrier off"));
        arrives_at(second);
        probe.finish();
        a.comes_to_rest();
        assert_eq!(a.workers(), workers);
    }
}

impl Drop for Bond<'_> {
    fn drop(&mut self) {
        self.lab.sh.attempt(&format!(
            "set +e; ip link del {0}t; ip link del {0}
             for port in {1}; do rdma link delete $port; ip link del $port; done",
            self.name,
            self.ports.join(" ")
        ));
    }
}

const NOTICE: &str = "the bond has changed port";

#[test]
#[ignore = "needs Soft-RoCE"]
fn links_follow_a_bond_to_its_other_port_and_so_do_those_on_a_vlan() {
    for stack in ["top=$bond", "ip link add $top link $bond up type vlan id 7"] {
        let lab = Lab::new();
        let bond = Bond::new(&lab, stack);
        let links = bond.links("");
        bond.is_followed_by(&links);
        assert_eq!(links[0].log().matches(NOTICE).count(), 3, "{stack}");
    }
}

/// The daemon does not look under a bridge, so this is how a rail that has restarted too early fares.
#[test]
#[ignore = "needs Soft-RoCE"]
fn links_follow_an_address_that_moves_to_another_rdma_device_with_no_other_sign() {
    let lab = Lab::new();
    let bond = Bond::new(&lab, "ip link add $top up type bridge; ip link set $bond master $top");
    let links = bond.links("");
    bond.is_followed_by(&links);
    assert!(!links[0].log().contains(NOTICE));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn links_on_a_macvlan_restart_too() {
    let lab = Lab::new();
    let bond = Bond::new(&lab, "ip link add $top link $bond up type macvlan");
    let [a, b] = bond.links("");
    a.pings(&b);
    bond.choose(&bond.ports[1]);
    // The kernel gives a macvlan's address to both RDMA devices, so they need not change device.
    until("the restart", || a.log().contains(NOTICE));
    bond.awaits_ping(&a, &b);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_link_on_tcp_is_not_restarted_when_the_bond_changes_port() {
    let lab = Lab::new();
    let bond = Bond::new(&lab, "top=$bond");
    let [a, b] = bond.links("fabric tcp");
    a.pings(&b);
    bond.choose(&bond.ports[1]);
    // The daemon hears of this after the change of port.
    lab.sh.run(&format!("ip link set {} down", bond.name));
    until("no carrier", || a.status()["waiting_for"].is_string());
    assert!(!a.log().contains(NOTICE));
}
