//! The manual's recipe for a VM, with a real one.

use crate::lab::{Lab, quote};
use crate::native::recipes::{hosts, recipe, serve_dhcp};

#[test]
#[ignore = "needs root, and QEMU"]
fn a_vm_on_a_bridge_gets_a_lease_and_moves_a_file() {
    let lab = Lab::new();
    let [server, host] = hosts(&lab);
    serve_dhcp(&server);
    host.run(&recipe("tuntap add vm1", 2));
    let [sent, received] = ["sent", "received"].map(|name| lab.file(name));
    server.run(&format!("head -c 8M /dev/urandom >{sent}"));
    server.spawn(&format!("socat -u FILE:{sent} TCP-LISTEN:8"));
    server.spawn(&format!("socat -u TCP-LISTEN:9 CREATE:{received}"));
    server.awaits_listener(9);
    let inside = "ip link set eth0 up; cd /run/tmp
        printf '#!/bin/sh\\n[ $1 != bound ] || ip address add $ip/24 dev eth0\\n' >hook; chmod +x hook
        busybox udhcpc -q -n -t 20 -i eth0 -s ./hook
        socat -u TCP:10.9.0.1:8 CREATE:file; socat -u FILE:file TCP:10.9.0.1:9";
    let guest = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/guest");
    let said = lab.sh.run(&format!(
        "nsenter --net=/run/netns/{} {} --timeout 280 --tap vm1 bash -ec {}",
        host.ns,
        quote(guest),
        quote(inside)
    ));
    assert!(said.contains("lease of 10.9.0.1"), "{said}");
    lab.sh.insist(&format!("cmp {sent} {received}"));
}
