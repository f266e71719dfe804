//! Two guests with two cables between them, and a Soft-RoCE device at each end of each.

use crate::lab::{self, Lab, Node, PATIENT, Paced, PortFault, Ports, introduce};

/// The rate of the numbered datagrams in each direction, which an emulated guest carries easily.
const KILOBITS: u64 = 500;

/// Each cable, as each guest has it.
pub type Cables = [[Lab; 2]; 2];

pub fn cables() -> Cables {
    [Lab::two_guests_on("eth0"), Lab::two_guests_on("eth1")]
}

/// A link in each guest, on both cables.
pub fn links<'a>(cables: &'a Cables, settings: &str) -> [Node<'a>; 2] {
    let links = [0, 1].map(|guest: u8| {
        let (n, [first, second]) = (guest + 1, cables.each_ref().map(|it| &it[usize::from(guest)]));
        second.sh.run(&format!("ip address add 192.0.2.{n}/24 dev {}", second.wire));
        first.link(n, &format!("local 198.51.100.{n} local 192.0.2.{n} {PATIENT} {settings}"))
    });
    introduce(&links.each_ref());
    links[0].pings(&links[1]);
    links
}

impl Ports for Cables {
    fn set_fault(&self, guest: usize, cable: usize, fault: PortFault, is_broken: bool) {
        let lab = &self[cable][guest];
        match fault {
            PortFault::Silence => lab.impair(if is_broken { "loss 100%" } else { "" }),
            PortFault::PulledCable => {
                let state = if is_broken { "on" } else { "off" };
                lab.sh.run(&format!("ip link set {} protodown {state}", lab.wire));
            }
            PortFault::Removal if is_broken => {
                lab.sh.run(&format!("timeout 150 rdma link delete {}", lab.wire));
            }
            PortFault::Removal => lab.add_rdma_device(),
        }
    }

    fn mend(&self, guest: usize, cable: usize) {
        let lab = &self[cable][guest];
        if lab.mend_rdma_device(&lab.wire) {
            println!("Soft-RoCE had jammed");
        }
    }
}

pub fn outlast_faults(cables: &Cables, links: &[Node<'_>; 2]) {
    let paced = Paced::with_echo(&links[0], &links[1], KILOBITS);
    lab::outlast_faults(cables, ["198.51.100.", "192.0.2."], links, paced);
}

#[test]
#[ignore = "needs two guests"]
fn faults_of_one_cable_lose_repeat_and_reorder_nothing() {
    let cables = cables();
    outlast_faults(&cables, &links(&cables, ""));
}

#[test]
#[ignore = "needs two guests"]
fn faults_of_one_cable_lose_repeat_and_reorder_nothing_that_is_encrypted() {
    let cables = cables();
    for lab in &cables[0] {
        lab.sh.run("umask 077; echo a secret that is long enough >/run/tmp/faults.key");
    }
    outlast_faults(&cables, &links(&cables, "key-file /run/tmp/faults.key encrypt on"));
}

#[test]
#[ignore = "needs two guests"]
fn one_stream_uses_both_cables() {
    let cables = cables();
    let [a, b] = links(&cables, "");
    // The cables must be slower than the emulated CPUs, or one would be enough.
    for [near, _] in &cables {
        near.impair("rate 10mbit");
    }
    a.iperf(&b, &format!("-c {} -t 10", b.address()));
    let sent: Vec<_> = a.paths().iter().map(|path| path["tx_bytes"].as_u64().unwrap()).collect();
    println!("the cables carried {sent:?} bytes");
    assert!(matches!(sent[..], [one, other] if one.min(other) > (one + other) / 5), "{sent:?}");
}
