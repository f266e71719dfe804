//! The packages and the image, installed with the real programs in a guest. `tools/test` builds them
//! first, and gives each of these modules a guest of its own.

mod deb;
mod kubernetes;
mod rpm;
mod systemd;

use crate::lab::{Lab, Node};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// Hosts A and B of the manual. A is the guest's first namespace, in which the package runs.
fn two_hosts(lab: &Lab) -> [Node<'_>; 2] {
    lab.sh.run(&format!(
        "for n in 1 2; do ip address add 192.0.2.$n/24 dev {}; done
         [[ -e /run/netns/host ]] || ip netns attach host $$",
        lab.wire
    ));
    [Node::new(lab, 1, "host".into()), lab.site(2)]
}
