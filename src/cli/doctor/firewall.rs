//! The ports that a link needs open, and this host's firewalls that may keep them shut.

use std::collections::BTreeSet;
use std::fmt;
use std::process::{Command, Stdio};

use crate::api::LinkStatus;
use crate::rail::FabricKind;
use crate::util::shell_quote::quoted;

/// Where Soft-RoCE listens, and where links meet in the multicast group.
const ROCE_PORT: u16 = 4791;
const GROUP_PORT: u16 = 4755;

/// What must be let in: each is `tcp` or `udp`, and a port.
pub(super) struct Needs {
    ports: BTreeSet<(&'static str, u16)>,
    is_ipv6: bool,
}

impl Needs {
    pub(super) fn of(LinkStatus { settings, rails, .. }: &LinkStatus) -> Self {
        let mut ports = BTreeSet::new();
        for rail in rails {
            // Hardware takes its packets before any firewall of the host sees them.
            match (rail.fabric, rail.adapter.as_ref().map(|it| it.provider.as_str())) {
                (FabricKind::Tcp, _) | (_, Some("siw")) => ports.insert(("tcp", settings.port)),
                (_, Some("rxe")) => ports.insert(("udp", ROCE_PORT)),
                _ => false,
            };
        }
        if settings.discover {
            ports.extend([("udp", settings.port), ("udp", GROUP_PORT)]);
        }
        Self { ports, is_ipv6: settings.endpoint().is_ipv6() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ports.is_empty()
    }

    /// One command for each port.
    fn commands(&self, command: impl Fn(&str, u16) -> String) -> String {
        let all: Vec<_> =
            self.ports.iter().map(|&(protocol, port)| command(protocol, port)).collect();
        all.join(" && ")
    }

    /// Whether these rules drop something, and do not accept each port by its number before they name it
    /// otherwise. They are not evaluated, so this is only a suspicion.
    fn may_be_shut_by(&self, rules: &str) -> bool {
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

impl fmt::Display for Needs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self.ports.iter().map(|(protocol, port)| format!("{protocol} port {port}"));
        out.write_str(&all.collect::<Vec<_>>().join(", "))
    }
}

/// A firewall that may keep the ports shut.
pub(super) struct Firewall {
    pub name: String,
    /// The command that opens them, unless it would also let in a host that is blocked.
    pub cure: Option<String>,
}

impl Firewall {
    /// The cure goes before all of these rules, and so would override one that blocks a host.
    fn new(name: String, rules: &str, cure: String) -> Self {
        let blocks_a_host = |rule: &str| {
            let has = |words: &[&str]| rule.split_whitespace().any(|word| words.contains(&word));
            has(&["saddr", "-s", "--match-set"]) && has(&["drop", "reject", "DROP", "REJECT"])
        };
        Self { name, cure: (!rules.lines().any(blocks_a_host)).then_some(cure) }
    }
}

/// Those in this thread's namespace that may keep a port shut.
pub(super) fn suspects(needs: &Needs) -> Vec<Firewall> {
    let iptables = if needs.is_ipv6 { "ip6tables" } else { "iptables" };
    let mut found = in_nftables(&output("nft", &["--terse", "list", "ruleset"]), needs);
    found.extend(in_iptables(&output(iptables, &["-S"]), iptables, needs));
    found
}

/// A program that is not installed has no rules.
fn output(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
}

fn in_nftables(ruleset: &str, needs: &Needs) -> Vec<Firewall> {
    let mut found = Vec::new();
    for table in format!("\n{ruleset}").split("\ntable ").skip(1) {
        let [family, name, ..] = table.split_whitespace().take(2).collect::<Vec<_>>()[..] else {
            continue;
        };
        let is_ours = family == "inet" || family == if needs.is_ipv6 { "ip6" } else { "ip" };
        let chains = table.split("\tchain ").skip(1);
        // Such a chain is that of iptables, which could not read it after `nft` had changed it.
        let inputs =
            chains.clone().filter(|it| it.contains(" hook input ") && !it.starts_with("INPUT "));
        let inputs: Vec<_> = inputs.filter_map(|chain| chain.split_whitespace().next()).collect();
        let may_see_input =
            |chain: &&str| !chain.contains(" hook ") || chain.contains(" hook input ");
        let rules: String = chains.filter(may_see_input).collect();
        if !is_ours || inputs.is_empty() || !needs.may_be_shut_by(&rules) {
            continue;
        }
        found.push(if name == "firewalld" {
            let add = |protocol: &str, port| {
                // A reload would discard the rules that are not permanent.
                let option = format!("--add-port={port}/{protocol}");
                format!("firewall-cmd --permanent {option} && firewall-cmd {option}")
            };
            // firewalld applies the rules for single hosts before those for ports.
            Firewall { name: name.into(), cure: Some(needs.commands(add)) }
        } else {
            let open = |chain: &&str| {
                let place = format!("{family} {} {}", quoted(name), quoted(chain));
                needs.commands(|protocol, port| {
                    format!("nft insert rule {place} {protocol} dport {port} accept")
                })
            };
            let cure = inputs.iter().map(open).collect::<Vec<_>>().join(" && ");
            Firewall::new(format!("nftables, in the table {family} {name}"), &rules, cure)
        });
    }
    found
}

fn in_iptables(all_rules: &str, program: &str, needs: &Needs) -> Option<Firewall> {
    // Docker, for one, drops only what is forwarded.
    let is_for_input = |rule: &&str| {
        rule.split(' ').nth(1).is_some_and(|chain| chain == "INPUT" || chain.contains("input"))
    };
    let rules = all_rules.lines().filter(is_for_input).collect::<Vec<_>>().join("\n");
    if !needs.may_be_shut_by(&rules) {
        return None;
    }
    Some(if rules.contains(" ufw") {
        let allow = |protocol: &str, port| format!("ufw prepend allow {port}/{protocol}");
        Firewall::new("ufw".into(), all_rules, needs.commands(allow))
    } else {
        let insert = |protocol: &str, port| {
            format!("{program} -I INPUT -p {protocol} --dport {port} -j ACCEPT")
        };
        Firewall::new(program.into(), all_rules, needs.commands(insert))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needs() -> Needs {
        Needs { ports: [("tcp", 4756), ("udp", 4755)].into(), is_ipv6: false }
    }

    #[test]
    fn a_front_end_is_given_its_own_command_and_rules_that_only_forward_are_no_suspects() {
        let table = |name, hook| {
            format!(
                "table inet {name} {{\n\tchain a {{\n\t\ttype filter hook {hook} priority 0;\n\t\treject\n\t}}\n}}\n"
            )
        };
        let found =
            in_nftables(&(table("router", "forward") + &table("firewalld", "input")), &needs());
        let [Firewall { cure: Some(cure), .. }] = &found[..] else {
            panic!("{} firewalls", found.len())
        };
        assert!(cure.starts_with("firewall-cmd --permanent --add-port=4756/tcp && "), "{cure}");

        let cure = |rules| in_iptables(rules, "iptables", &needs()).and_then(|it| it.cure);
        assert_eq!(cure("-P INPUT ACCEPT\n-P FORWARD DROP\n-A DOCKER -j DROP"), None);
        let ufw = "-P INPUT DROP\n-A INPUT -j ufw-before-input\n-A ufw-user-input -p tcp --dport 4756 -j ACCEPT";
        assert_eq!(cure(ufw).unwrap(), "ufw prepend allow 4756/tcp && ufw prepend allow 4755/udp");
        assert_eq!(cure(&format!("{ufw}\n-A ufw-user-input -p udp --dport 4755 -j ACCEPT")), None);
    }
}
