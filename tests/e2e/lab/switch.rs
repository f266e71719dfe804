//! Hosts with several ports, whose cables can be pulled. Their links are on tcp, in the same
//! namespace as the ports.

use ipnet::IpNet;
use serde_json::Value;

use super::{Lab, Node, eventually};

/// It keeps each subnet apart from the others.
pub struct Switch<'a> {
    lab: &'a Lab,
    ns: String,
}

impl<'a> Switch<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        Self { lab, ns: lab.namespace("switch") }
    }

    fn run(&self, commands: &str) {
        let (Self { lab, ns }, commands) = (self, super::quote(commands));
        lab.sh.run(&format!("nsenter --net=/run/netns/{ns} bash -ec {commands}"));
    }

    /// Host `n`, with no link. Its ports `eth1`, `eth2` and so on have these addresses.
    pub fn host_at(&self, n: u8, addresses: &[String]) -> Node<'a> {
        let node = Node::new(self.lab, n, self.lab.namespace(n));
        for (port, address) in (1..).zip(addresses) {
            let (bridge, ns) = (address.parse::<IpNet>().unwrap().network(), &node.ns);
            self.run(&format!(
                "ip link show {bridge} &>/dev/null || ip link add {bridge} up type bridge
                 ip link add h{n}p{port} mtu 9000 type veth peer name eth{port} mtu 9000 netns {ns}
                 ip link set h{n}p{port} master {bridge} up
                 ip -n {ns} address add {address} dev eth{port}; ip -n {ns} link set eth{port} up"
            ));
        }
        node
    }

    /// The same with so many ports, of which port `p` has the address `198.18.p.n`.
    pub fn host(&self, n: u8, ports: u8) -> Node<'a> {
        let addresses: Vec<_> = (1..=ports).map(|port| format!("198.18.{port}.{n}/24")).collect();
        self.host_at(n, &addresses)
    }

    /// Hosts 1 and 2, whose links have these settings and list each other at their first ports.
    pub fn pair(&self, ports: u8, settings: &str) -> [Node<'a>; 2] {
        [(1, 2), (2, 1)].map(|(n, other)| {
            let node = self.host(n, ports);
            node.start_on_ports(settings);
            node.ibtun(&format!("neigh add 10.9.0.{other} lladdr 198.18.1.{other} dev ibt0"));
            node
        })
    }

    /// Pulls a host's cable, which takes the carrier from its port, or plugs it in.
    pub fn plug(&self, host: &Node<'_>, port: u8, is_plugged: bool) {
        let state = if is_plugged { "up" } else { "down" };
        self.run(&format!("ip link set h{}p{port} {state}", host.n));
    }

    /// Has the switch drop all that comes from a host's port or is for it, or stop that.
    pub fn silence(&self, host: &Node<'_>, port: u8, is_silent: bool) {
        let master = if is_silent { "nomaster".into() } else { format!("master 198.18.{port}.0") };
        self.run(&format!("ip link set h{}p{port} {master}", host.n));
    }

    /// Makes the switch drop the packets from a host's port that match this nftables expression. `None`
    /// ends that.
    pub fn drop_from(&self, host: &Node<'_>, port: u8, which: Option<&str>) {
        let name = format!("h{}p{port}", host.n);
        self.run(&match which {
            None => format!("nft delete table netdev {name}"),
            Some(which) => format!(
                "nft 'add table netdev {name}; add chain netdev {name} in \
                 {{ type filter hook ingress device {name} priority 0; }}; \
                 add rule netdev {name} in {which} drop'"
            ),
        });
    }
}

impl Node<'_> {
    /// Starts its link on a host of a [`Switch`].
    pub fn start_on_ports(&self, settings: &str) {
        let address = self.address();
        self.run(&format!("ibtun link add ibt0 fabric tcp address {address}/24 {settings} up"));
    }

    /// The paths to its first peer.
    pub fn paths(&self) -> Vec<Value> {
        self.json("-s peer show dev ibt0")[0]["paths"].as_array().unwrap().clone()
    }

    /// Waits until those are in these states.
    #[track_caller]
    pub fn awaits_paths(&self, states: &[&str]) -> Vec<Value> {
        eventually(|| {
            let paths = self.paths();
            let fit = paths.iter().map(|path| &path["state"]).eq(states);
            if fit { Ok(paths) } else { Err(format!("{states:?} in {}", Value::from(paths))) }
        })
    }
}
