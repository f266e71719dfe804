//! Faults of one of two ports on tcp, which must lose nothing.

use crate::lab::{Lab, Node, Paced, PortFault, Ports, Switch, outlast_faults, setting};

struct Switched<'a> {
    switch: &'a Switch<'a>,
    links: &'a [Node<'a>; 2],
}

impl Ports for Switched<'_> {
    fn set_fault(&self, host: usize, port: usize, fault: PortFault, is_broken: bool) {
        let (node, port) = (&self.links[host], u8::try_from(port).unwrap() + 1);
        match fault {
            PortFault::Silence => self.switch.drop_from(node, port, is_broken.then_some("")),
            PortFault::PulledCable => self.switch.plug(node, port, !is_broken),
            PortFault::Removal => {
                let verb = if is_broken { "del" } else { "add" };
                node.run(&format!("ip address {verb} 198.18.{port}.{}/24 dev eth{port}", node.n));
            }
        }
    }
}

fn outlast_faults_with(settings: impl FnOnce(&Lab) -> String) {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let links = switch.pair(2, &format!("local eth1 local eth2 {}", settings(&lab)));
    let [a, b] = &links;
    a.pings(b);
    // The default is low, because other tests share the CPU.
    let paced = Paced::start(a, b, 1000 * setting("IBTUN_TEST_MEGABITS", 5));
    outlast_faults(
        &Switched { switch: &switch, links: &links },
        ["198.18.1.", "198.18.2."],
        &links,
        paced,
    );
}

#[test]
#[ignore = "needs root"]
fn faults_of_one_port_lose_repeat_and_reorder_nothing() {
    outlast_faults_with(|_| String::new());
}

#[test]
#[ignore = "needs root"]
fn faults_of_one_port_lose_repeat_and_reorder_nothing_that_is_encrypted() {
    outlast_faults_with(|lab| {
        format!("key-file {} encrypt on", lab.write("key", "a secret that is long enough"))
    });
}
