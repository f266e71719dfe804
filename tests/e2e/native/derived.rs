//! The IP and MAC addresses that a link derives, and host names whose addresses change.

use std::os::unix::net::UnixDatagram;

use ibtun::packet::MacAddress;

use super::fleet::{Fleet, manuals_file};
use crate::lab::{Lab, Node, Switch, until};

const LINK: &str = "ibt0 fabric tcp subnet 10.9.0.0/24";
const DISCOVER: &str = "discover on allow 198.18.0.0/16";

/// The link's global addresses, separated by spaces.
fn addresses(node: &Node<'_>) -> String {
    let shown = node.run("ip -br address show ibt0 scope global");
    shown.split_whitespace().skip(2).collect::<Vec<_>>().join(" ")
}

/// Checks that the link has this address, and the MAC address that is made from `source`.
#[track_caller]
fn assert_derived(node: &Node<'_>, address: &str, source: &str) {
    node.ibtun("link wait ibt0 timeout 30");
    assert_eq!(addresses(node), address);
    assert_eq!(node.status()["address"], MacAddress::derive(&format!("{source}:4755")).to_string());
}

/// Hosts 1 and 2 both have the host part 7, and host 3 has 9.
fn hosts_with_one_host_part(lab: &Lab) -> [Node<'_>; 3] {
    let switch = Switch::new(lab);
    [(1, "1.7"), (2, "2.7"), (3, "1.9")]
        .map(|(n, end)| switch.host_at(n, &[format!("198.18.{end}/16")]))
}

#[track_caller]
fn assert_reports_duplicate(node: &Node<'_>) {
    let words = "10.9.0.7 would be a duplicate";
    until("the fault", || node.ibtun("link show ibt0").contains(words));
    until("the log", || node.log().contains(words));
    assert!(!addresses(node).contains("10.9.0.7"));
    node.lab.sh.fails(&node.inside("ibtun link wait ibt0 timeout 1"), 2, &["lacks its address"]);
}

#[test]
#[ignore = "needs root"]
fn a_newcomer_leaves_a_derived_address_to_its_holder_until_that_is_deleted() {
    let lab = Lab::new();
    let [holder, newcomer, client] = hosts_with_one_host_part(&lab);
    for node in [&holder, &client, &newcomer] {
        node.run(&format!("ibtun link add {LINK} local eth1 {DISCOVER} up"));
    }
    assert_eq!(addresses(&newcomer), "");
    assert_reports_duplicate(&newcomer);
    super::doctor::finding(&lab, &newcomer.inside("ibtun -j doctor"), "would be a duplicate");
    let owner = |address| client.json(&format!("neigh show {address}"))[0]["lladdr"].take();
    client.reaches_address("10.9.0.7");
    assert_eq!(owner("10.9.0.7"), "198.18.1.7:4755");

    // An address that is added on purpose still moves.
    for (node, endpoint) in [(&holder, "198.18.1.7:4755"), (&newcomer, "198.18.2.7:4755")] {
        node.run("ip address add 10.9.0.100/32 dev ibt0");
        until("the floating address", || owner("10.9.0.100") == endpoint);
    }
    holder.ibtun("link del ibt0");
    until("the free address", || addresses(&newcomer).contains("10.9.0.7/24"));
}

#[test]
#[ignore = "needs root"]
fn a_holder_whose_daemon_was_dead_when_the_newcomer_came_gets_its_address_back() {
    let lab = Lab::new();
    let [holder, newcomer, client] = hosts_with_one_host_part(&lab);
    let add = format!("ibtun link add {LINK} local eth1 {DISCOVER} up");
    holder.run(&format!("{add}; ibtun link wait ibt0 timeout 30"));
    holder.kill("KILL");
    newcomer.run(&format!("{add}; ibtun link wait ibt0 timeout 30"));
    client.run(&add);
    holder.run("ibtun link add ibt0");
    assert_reports_duplicate(&newcomer);
    assert_eq!(addresses(&holder), "10.9.0.7/24");
    client.reaches_address("10.9.0.7");
    assert_eq!(client.json("neigh show 10.9.0.7")[0]["lladdr"], "198.18.1.7:4755");
}

#[test]
#[ignore = "needs root"]
fn an_address_that_a_reload_added_is_saved_with_the_time_at_which_it_was_taken() {
    let lab = Lab::new();
    let node = Switch::new(&lab).host(7, 1);
    let file = lab.write("a.toml", "fabric = 'tcp'\nlocal = 'eth1'\n");
    node.run(&format!(
        "ibtun link add ibt0 config {file} up
         echo \"subnet = '10.9.0.0/24'\" >>{file}; ibtun link reload ibt0"
    ));
    until("the address", || addresses(&node) == "10.9.0.7/24");
    // Without the time, the next daemon would claim to have had the address for ever.
    let path = node.status()["log_file"].as_str().unwrap().replace(".log", ".json");
    let state = lab.sh.json(&format!("cat {path}"));
    assert!(state["taken_at"]["10.9.0.7"].as_u64() > Some(0), "{state}");
}

#[test]
#[ignore = "needs root"]
fn ethernet_mode_finds_the_holder_of_either_kind_of_address_without_discovery() {
    let lab = Lab::new();
    let [holder, newcomer, _] = hosts_with_one_host_part(&lab);
    let words = "mode ethernet local eth1 peer 198.18.1.7 peer 198.18.2.7 up";
    holder.run(&format!("ibtun link add {LINK} address fd09::207/64 {words}"));
    holder.ibtun("link wait ibt0 timeout 30");
    until("the IPv6 address", || !holder.run("ip address show ibt0").contains("tentative"));
    newcomer.run(&format!("ibtun link add {LINK} subnet fd09::/64 {words}"));
    assert_reports_duplicate(&newcomer);
    until("the fault", || newcomer.ibtun("link").contains("fd09::207 would be a duplicate"));
    assert_eq!(addresses(&newcomer), "");
}

#[test]
#[ignore = "needs root"]
fn one_of_two_hosts_that_start_together_gets_the_address() {
    let peers = "mode ethernet peer 198.18.1.7 peer 198.18.2.7";
    for words in [DISCOVER, peers] {
        let lab = Lab::new();
        let [one, other, _] = hosts_with_one_host_part(&lab);
        let nodes = [&one, &other];
        let add = format!("ibtun link add {LINK} local eth1 {words} up");
        let [first, second] = nodes.map(|node| node.inside(&add));
        lab.sh.run(&format!("{first} & {second}; wait $!"));
        until("one holder and one fault", || {
            let mut states =
                nodes.map(|node| (addresses(node), node.ibtun("link").contains("duplicate")));
            states.sort();
            states == [(String::new(), true), ("10.9.0.7/24".into(), false)]
        });
    }
}

#[test]
#[ignore = "needs root"]
fn saved_state_that_records_no_source_keeps_its_addresses_too() {
    let lab = Lab::new();
    let node = Switch::new(&lab).host(7, 1);
    node.run(&format!("ibtun link add {LINK} mode ethernet local eth1 up"));
    assert_derived(&node, "10.9.0.7/24", "198.18.1.7");
    let path = node.status()["log_file"].as_str().unwrap().replace(".log", ".json");
    node.kill("KILL");
    let mut state: serde_json::Map<_, _> =
        serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    state.retain(|key, _| key != "mac_source" && key != "taken_at");
    std::fs::write(&path, serde_json::to_vec(&state).unwrap()).unwrap();
    node.run("ip address add 198.18.0.3/24 dev eth1; ibtun link add ibt0");
    assert_derived(&node, "10.9.0.7/24", "198.18.1.7");
}

#[test]
#[ignore = "needs root"]
fn a_container_bridge_does_not_stand_for_the_host() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let nodes = [2, 3].map(|n| {
        let node = switch.host_at(n, &[format!("172.20.0.{n}/24")]);
        node.run(&format!(
            "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
             ip link add guest up master docker0 type veth peer name eth0 netns {}
             ibtun link add {LINK} mode ethernet local 172.16.0.0/12 discover on allow 172.16.0.0/12 up",
            lab.namespace(format!("c{n}"))
        ));
        assert_derived(&node, &format!("10.9.0.{n}/24"), &format!("172.20.0.{n}"));
        node
    });
    nodes[0].reaches(&nodes[1]);
}

#[test]
#[ignore = "needs root"]
fn the_daemon_is_not_ready_before_its_first_port_has_given_it_its_addresses() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    for (n, local) in [(1, "local eth1 local eth2"), (2, "local 198.18.0.0/16")] {
        let node = switch.host_at(n, &[format!("198.18.1.{n}/24"), format!("198.18.2.9{n}/24")]);
        let path = lab.file(&format!("notify{n}"));
        let (manager, mut message) = (UnixDatagram::bind(&path).unwrap(), [0; 512]);
        manager.set_read_timeout(Some(std::time::Duration::from_mins(1))).unwrap();
        let mut says_ready = || {
            let length = manager.recv(&mut message).unwrap();
            message[..length].starts_with(b"READY=1")
        };
        node.run("ip address flush dev eth1; ip link set eth1 down");
        node.spawn(&format!("env NOTIFY_SOCKET={path} ibtun daemon {LINK} mode ethernet {local}"));
        assert!(!says_ready());
        node.run(&format!("ip address add 198.18.1.{n}/24 dev eth1; ip link set eth1 up"));
        while !says_ready() {}
        assert_eq!(addresses(&node), format!("10.9.0.{n}/24"));
        assert_derived(&node, &format!("10.9.0.{n}/24"), &format!("198.18.1.{n}"));
    }
}

#[test]
#[ignore = "needs root"]
fn neither_the_order_of_addresses_nor_a_secondary_or_deprecated_one_decides() {
    let lab = Lab::new();
    let node = Switch::new(&lab).host(7, 1);
    for order in [
        ["198.18.1.7/24", "198.18.2.8/24"],
        ["198.18.2.8/24", "198.18.1.7/24"],
        ["198.18.1.7/24", "198.18.1.3/24"],
        ["198.18.0.3/32", "198.18.1.7/24"],
        ["198.18.0.3/24 preferred_lft 0", "198.18.1.7/24"],
    ] {
        node.run("ip address flush dev eth1");
        for address in order {
            node.run(&format!("ip address add {address} dev eth1"));
        }
        node.run(&format!("ibtun link add {LINK} local eth1 up"));
        assert_eq!(addresses(&node), "10.9.0.7/24", "{order:?}");
        node.ibtun("link del ibt0");
    }
}

#[test]
#[ignore = "needs root"]
fn derived_addresses_outlast_a_restart_and_a_kill_whatever_the_underlay_has_become() {
    let lab = Lab::new();
    let node = Switch::new(&lab).host(7, 1);
    let text = "fabric = 'tcp'\nmode = 'ethernet'\nlocal = 'eth1'\nsubnet = '10.9.0.0/24'\n";
    node.run(&format!("ibtun link add ibt0 config {} up", lab.write("ibt0.toml", text)));
    assert_derived(&node, "10.9.0.7/24", "198.18.1.7");
    node.run("ip address flush dev eth1; ip address add 198.18.1.5/24 dev eth1");
    node.ibtun("link reload ibt0");
    node.kill("KILL");
    node.run("ibtun link add ibt0");
    assert_derived(&node, "10.9.0.7/24", "198.18.1.7");
    node.ibtun("link restart ibt0");
    assert_derived(&node, "10.9.0.7/24", "198.18.1.7");
}

/// Hosts `node1` and `node2`, which list each other by name and have no name server.
fn two_named_hosts(lab: &Lab) -> (Fleet<'_>, String) {
    let (fleet, file) = (Fleet::new(lab), manuals_file(lab, "[neigh]"));
    lab.write("nsswitch.conf", "hosts: files\n");
    lab.sh.run(&format!("sed -i /node3/d {file}"));
    fleet.name("198.18.1.1 node1\n198.18.1.2 node2\n");
    (fleet, file)
}

#[test]
#[ignore = "needs root"]
fn a_clone_takes_the_row_of_its_underlay_address_and_not_that_of_its_host_name() {
    let lab = Lab::new();
    let (fleet, file) = two_named_hosts(&lab);
    let (original, clone) = (fleet.start(1, &file), fleet.switch().host(2, 1));
    lab.sh.run(&fleet.on(&clone, &format!("hostname node1; ibtun link add ibt0 config {file} up")));
    clone.ibtun("link wait ibt0 timeout 30");
    assert_eq!(addresses(&clone), "10.9.0.2/24");
    clone.reaches(&original);
}

#[test]
#[ignore = "needs root"]
fn an_ipv6_address_that_failed_duplicate_detection_is_named_as_such() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [holder, node] = [1, 2].map(|n| switch.host(n, 1));
    holder.run("ip address add 2001:db8::7/64 dev eth1 nodad");
    node.run("ip address add 2001:db8::7/64 dev eth1");
    until("the detection", || node.run("ip address").contains("dadfailed"));
    let words = ["2001:db8::7 failed duplicate address detection"];
    for local in ["2001:db8::7", "2001:db8::/64"] {
        let add = format!("ibtun link add ibt0 fabric tcp local {local}");
        lab.sh.fails(&node.inside(&add), 2, &words);
        assert!(node.tries(&format!("ibtun doctor local {local}")).contains(words[0]));
    }
}

#[test]
#[ignore = "needs root"]
fn a_host_that_has_moved_is_let_in_and_its_new_address_outlasts_a_kill() {
    let lab = Lab::new();
    let (fleet, file) = two_named_hosts(&lab);
    let [a, b] = [1, 2].map(|n| fleet.start(n, &file));
    let lladdr = || a.json("neigh show 10.9.0.2")[0]["lladdr"].take();
    until("the lookup", || lladdr() == "198.18.1.2:4755");
    b.run("ip address del 198.18.1.2/24 dev eth1; ip address add 198.18.1.22/24 dev eth1");
    fleet.name("198.18.1.1 node1\n198.18.1.22 node2\n");
    b.reaches(&a);

    // Its answer shows that the configurator has finished with the lookup.
    a.ibtun("link set ibt0 up");
    a.kill("KILL");
    fleet.name("198.18.1.1 node1\n");
    lab.sh.run(&fleet.on(&a, "ibtun link add ibt0"));
    until("the saved address", || lladdr() == "198.18.1.22:4755");
}

#[test]
#[ignore = "needs root"]
fn a_name_is_followed_while_the_link_is_idle() {
    let lab = Lab::new();
    let (fleet, file) = two_named_hosts(&lab);
    let a = fleet.start(1, &file);
    let lladdr = || a.json("neigh show 10.9.0.2")[0]["lladdr"].take();
    until("the lookup", || lladdr() == "198.18.1.2:4755");
    fleet.name("198.18.1.1 node1\n198.18.1.22 node2\n");
    until("the new address", || lladdr() == "198.18.1.22:4755");
}

#[test]
#[ignore = "needs root"]
fn doctor_blames_a_name_that_resolves_only_to_an_address_inside_the_link() {
    let lab = Lab::new();
    let (fleet, file) = two_named_hosts(&lab);
    fleet.name("198.18.1.1 node1\n10.9.0.2 node2\n");
    let a = fleet.start(1, &file);
    until("the fault", || {
        let said = a.tries("ibtun doctor");
        assert!(!said.contains("ip route"), "{said}");
        said.contains("the name node2 has no address: it resolves only to 10.9.0.2")
    });
}
