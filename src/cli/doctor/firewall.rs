//! The TCP and UDP ports that a link needs open, and the firewalls on this host that may block
//! them.

use std::collections::BTreeSet;
use std::fmt;
use std::process::{Command, Stdio};

use super::link::CheckedLink;
use super::report::{Report, Status};
use crate::api::LinkStatus;
use crate::rail::FabricKind;
use crate::util::shell_quote::quoted;

/// The UDP port on which Soft-RoCE listens.
const ROCE_PORT: u16 = 4791;
/// The UDP port of discovery's multicast group.
const MULTICAST_PORT: u16 = 4755;

/// The ports that must be open. Each has a protocol, `tcp` or `udp`, and a number.
pub(super) struct RequiredPorts {
    ports: BTreeSet<(&'static str, u16)>,
    is_ipv6: bool,
}

impl RequiredPorts {
    pub(super) fn of(LinkStatus { settings, rails, .. }: &LinkStatus) -> Self {
        let mut ports = BTreeSet::new();
        for rail in rails {
            // An RDMA adapter receives its packets before the host's firewall can see them.
            match (rail.fabric, rail.adapter.as_ref().map(|it| it.provider.as_str())) {
                (FabricKind::Tcp, _) | (_, Some("siw")) => ports.insert(("tcp", settings.port)),
                (_, Some("rxe")) => ports.insert(("udp", ROCE_PORT)),
                _ => false,
            };
        }
        if settings.discover {
            ports.extend([("udp", settings.port), ("udp", MULTICAST_PORT)]);
        }
        Self { ports, is_ipv6: settings.endpoint().is_ipv6() }
    }

    /// Builds one command for each port, and joins them with `&&`.
    fn commands(&self, command: impl Fn(&str, u16) -> String) -> String {
        let all: Vec<_> =
            self.ports.iter().map(|&(protocol, port)| command(protocol, port)).collect();
        all.join(" && ")
    }

    /// Whether these rules may block a required port: some rule drops packets, and for some port,
    /// the first rule that names it is missing or does not accept. The rules are only searched and
    /// not evaluated, so this is a suspicion.
    fn may_be_blocked_by(&self, rules: &str) -> bool {
        let rules = rules.to_lowercase();
        let has =
            |rule: &str, word: &str| rule.split([' ', ',', ';', '\t', '\n']).any(|it| it == word);
        let is_open = |&(protocol, port): &(&str, u16)| {
            let first =
                rules.lines().find(|rule| has(rule, protocol) && has(rule, &port.to_string()));
            first.is_some_and(|rule| has(rule, "accept"))
        };
        (has(&rules, "drop") || has(&rules, "reject")) && !self.ports.iter().all(is_open)
    }
}

impl fmt::Display for RequiredPorts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // RDMA hardware needs no port on the host, but the network must still carry its traffic.
        if self.ports.is_empty() {
            return out.write_str("RDMA");
        }
        let all = self.ports.iter().map(|(protocol, port)| format!("{protocol} port {port}"));
        out.write_str(&all.collect::<Vec<_>>().join(", "))
    }
}

/// A firewall that may block the required ports.
struct Firewall {
    name: String,
    /// The command that opens the ports, unless it would also let in a host that is blocked.
    fix: Option<String>,
}

impl Firewall {
    /// The fix is inserted before all of `rules`, so it is withheld if one of them blocks a host.
    fn new(name: String, rules: &str, fix: String) -> Self {
        let blocks_a_host = |rule: &str| {
            let has = |words: &[&str]| rule.split_whitespace().any(|word| words.contains(&word));
            has(&["saddr", "-s", "--match-set"]) && has(&["drop", "reject", "DROP", "REJECT"])
        };
        Self { name, fix: (!rules.lines().any(blocks_a_host)).then_some(fix) }
    }
}

/// Reports each firewall on this host that may be the cause of `symptom`. Returns false if there is
/// none.
pub(super) fn report_suspects(
    report: &mut Report,
    link: &CheckedLink<'_>,
    required: &RequiredPorts,
    symptom: &str,
) -> bool {
    let suspects = link.daemon_namespace.within(|| Ok(suspects(required))).unwrap_or_default();
    for Firewall { name, fix } in &suspects {
        let mut message = format!(
            "{symptom}, and this host's firewall ({name}) may be the cause. It must let in {required}"
        );
        if fix.is_none() {
            message += ". It also blocks some hosts by their address, so put the new rules after \
                        the rules for those hosts";
        }
        report.add(Status::Fault, "firewall", message, fix.clone());
    }
    !suspects.is_empty()
}

/// The firewalls in this thread's namespace that may block a required port.
fn suspects(required: &RequiredPorts) -> Vec<Firewall> {
    let iptables = if required.is_ipv6 { "ip6tables" } else { "iptables" };
    let mut found = in_nftables(&output("nft", &["--terse", "list", "ruleset"]), required);
    found.extend(in_iptables(&output(iptables, &["-S"]), iptables, required));
    found
}

/// The output of a program. It is empty if the program is not installed.
fn output(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
}

fn in_nftables(ruleset: &str, required: &RequiredPorts) -> Vec<Firewall> {
    let mut found = Vec::new();
    for table in format!("\n{ruleset}").split("\ntable ").skip(1) {
        let [family, name, ..] = table.split_whitespace().take(2).collect::<Vec<_>>()[..] else {
            continue;
        };
        let is_ours = family == "inet" || family == if required.is_ipv6 { "ip6" } else { "ip" };
        let chains = table.split("\tchain ").skip(1);
        // A chain named `INPUT` belongs to iptables, which could not read it any more if `nft`
        // changed it.
        let inputs =
            chains.clone().filter(|it| it.contains(" hook input ") && !it.starts_with("INPUT "));
        let inputs: Vec<_> = inputs.filter_map(|chain| chain.split_whitespace().next()).collect();
        let may_see_input =
            |chain: &&str| !chain.contains(" hook ") || chain.contains(" hook input ");
        let rules: String = chains.filter(may_see_input).collect();
        if !is_ours || inputs.is_empty() || !required.may_be_blocked_by(&rules) {
            continue;
        }
        found.push(if name == "firewalld" {
            let add = |protocol: &str, port| {
                // A reload would discard the rules that are not permanent.
                let option = format!("--add-port={port}/{protocol}");
                format!("firewall-cmd --permanent {option} && firewall-cmd {option}")
            };
            // firewalld applies the rules for single hosts before those for ports.
            Firewall { name: name.into(), fix: Some(required.commands(add)) }
        } else {
            let open = |chain: &&str| {
                let location = format!("{family} {} {}", quoted(name), quoted(chain));
                required.commands(|protocol, port| {
                    format!("nft insert rule {location} {protocol} dport {port} accept")
                })
            };
            let fix = inputs.iter().map(open).collect::<Vec<_>>().join(" && ");
            Firewall::new(format!("nftables, in the table {family} {name}"), &rules, fix)
        });
    }
    found
}

fn in_iptables(all_rules: &str, program: &str, required: &RequiredPorts) -> Option<Firewall> {
    // Only rules for input count. Docker, for example, drops only forwarded packets.
    let is_for_input = |rule: &&str| {
        rule.split(' ').nth(1).is_some_and(|chain| chain == "INPUT" || chain.contains("input"))
    };
    let rules = all_rules.lines().filter(is_for_input).collect::<Vec<_>>().join("\n");
    if !required.may_be_blocked_by(&rules) {
        return None;
    }
    Some(if rules.contains(" ufw") {
        let allow = |protocol: &str, port| format!("ufw prepend allow {port}/{protocol}");
        Firewall::new("ufw".into(), all_rules, required.commands(allow))
    } else {
        let insert = |protocol: &str, port| {
            format!("{program} -I INPUT -p {protocol} --dport {port} -j ACCEPT")
        };
        Firewall::new(program.into(), all_rules, required.commands(insert))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn required() -> RequiredPorts {
        RequiredPorts { ports: [("tcp", 4756), ("udp", 4755)].into(), is_ipv6: false }
    }

    #[test]
    fn the_fix_uses_the_firewalls_front_end_and_forwarding_rules_are_ignored() {
        let table = |name, hook| {
            format!(
                "table inet {name} {{\n\tchain a {{\n\t\ttype filter hook {hook} priority 0;\n\t\treject\n\t}}\n}}\n"
            )
        };
        let found =
            in_nftables(&(table("router", "forward") + &table("firewalld", "input")), &required());
        let [Firewall { fix: Some(fix), .. }] = &found[..] else {
            panic!("{} firewalls", found.len())
        };
        assert!(fix.starts_with("firewall-cmd --permanent --add-port=4756/tcp && "), "{fix}");

        let fix = |rules| in_iptables(rules, "iptables", &required()).and_then(|it| it.fix);
        assert_eq!(fix("-P INPUT ACCEPT\n-P FORWARD DROP\n-A DOCKER -j DROP"), None);
        let ufw = "-P INPUT DROP\n-A INPUT -j ufw-before-input\n-A ufw-user-input -p tcp --dport 4756 -j ACCEPT";
        assert_eq!(fix(ufw).unwrap(), "ufw prepend allow 4756/tcp && ufw prepend allow 4755/udp");
        assert_eq!(fix(&format!("{ufw}\n-A ufw-user-input -p udp --dport 4755 -j ACCEPT")), None);
    }
}
