//! Starting and restarting, when something else happens meanwhile or has been left behind.

use ibtun::api::Request;

use crate::lab::{Lab, Lease, introduce, until};
use crate::mission::teardown::Stream;
use crate::native::doctor::cure;

#[test]
#[ignore = "needs root"]
fn during_a_restart_sighup_is_a_reload_and_a_command_waits_for_the_new_daemon() {
    let lab = Lab::new();
    let a = lab.site(1);
    let [program, gate, said] = ["ibtun", "gate", "said"].map(|name| lab.file(name));
    let real = lab.sh.run("command -v ibtun");
    let path = a.config_file("");
    lab.sh.run(&format!("install {} {program}", real.trim()));
    lab.sh.run(&format!("{} {program} link add ibt0 config {path} up", lab.under));
    let pid = a.pid();

    // The new program stays where no daemon listens, until the gate is opened.
    let slow = format!(
        "#!/usr/bin/perl\nselect(undef, undef, undef, 0.01) until -e '{gate}' or time > $^T + 300;
         exec '{}', @ARGV;",
        real.trim()
    );
    lab.sh.run(&format!("install {} {program}", lab.write("slow", &slow)));
    let in_background = |words: &str| {
        let command = format!("ibtun -n {} {words} >>{said} 2>&1 & echo $!", a.ns);
        lab.sh.run(&command).trim().parse::<u64>().unwrap()
    };
    let restart = in_background("link restart ibt0");
    lab.sh.insist(&format!("readlink /proc/{pid}/exe | grep perl"));
    a.config_file("tos = 8");
    lab.sh.run(&format!("kill -HUP {pid}"));
    let commands = [restart, in_background("link set ibt0 down"), in_background("peer show")];
    for command in commands {
        lab.sh.insist(&format!("grep -q nanosleep /proc/{command}/wchan || [ -s {said} ]"));
    }
    lab.write("gate", "");
    until("the commands", || !commands.iter().any(|&command| lab.sh.is_running(command)));
    assert_eq!(std::fs::read_to_string(&said).unwrap(), "");
    until("the reload", || a.status()["settings"]["tos"] == 8);
    assert_eq!((a.pid(), &a.status()["operstate"]), (pid, &"DOWN".into()));
}

#[test]
#[ignore = "needs root"]
fn the_program_that_a_restart_executes_can_be_stopped_even_if_it_keeps_its_signal_mask() {
    let lab = Lab::new();
    let (a, program) = (lab.site(1), lab.file("ibtun"));
    lab.sh.run(&format!("install \"$(command -v ibtun)\" {program}"));
    lab.sh.run(&format!("{} {program} link add {}", lab.under, a.arguments("")));
    let (pid, other) = (a.pid(), lab.write("other", "#!/usr/bin/perl\nsleep 300"));
    lab.sh.run(&format!("install {other} {program}"));
    a.hotline()(&Request::Restart { changes: Vec::new() });
    lab.sh.insist(&format!("readlink /proc/{pid}/exe | grep perl"));
    lab.sh.run(&format!("kill {pid}"));
    until("it to end", || !lab.sh.is_running(pid));
}

#[test]
#[ignore = "needs root"]
fn a_daemon_keeps_no_descriptor_of_its_caller_but_the_namespace_that_it_was_given() {
    let lab = Lab::new();
    let (a, lock) = (lab.site(1), lab.file("lock"));
    lab.sh.run(&format!("flock {lock} {} 7</run/netns/{}", a.add("netns /dev/fd/7"), a.ns));
    lab.sh.run(&format!("flock --nonblock {lock} true"));
    a.ibtun("link restart ibt0");
}

#[test]
#[ignore = "needs root"]
fn a_key_file_may_be_a_descriptor_on_the_command_line_and_in_a_config_file() {
    let lab = Lab::new();
    let (a, key) = (lab.site(1), lab.write("key", "a secret that is long enough"));
    let path = a.config_file("key-file = '/dev/fd/3'");
    let from_file = format!("{} ibtun link add ibt0 config {path}", lab.under);
    for add in [a.add("key-file /dev/fd/3"), from_file] {
        lab.sh.run(&format!("{add} 3<{key}"));
        for verb in ["reload", "restart", "del"] {
            a.ibtun(&format!("link {verb} ibt0"));
        }
    }
}

/// A run-time directory that has little room, for as long as this lives.
struct SmallDisk<'a>(&'a Lab);

impl Drop for SmallDisk<'_> {
    fn drop(&mut self) {
        self.0.sh.attempt("umount --lazy $IBTUN_RUNTIME_DIR");
    }
}

#[test]
#[ignore = "needs root"]
fn a_link_comes_back_on_a_full_disk_and_a_change_that_cannot_be_saved_is_not_made() {
    let lab = Lab::new();
    lab.sh.run("mkdir $IBTUN_RUNTIME_DIR; mount -t tmpfs -o size=64k none $IBTUN_RUNTIME_DIR");
    let _disk = SmallDisk(&lab);
    let [a, b] = [1, 2].map(|n| lab.link(n, ""));
    introduce(&[&a, &b]);
    lab.sh.fails("cat /dev/zero >$IBTUN_RUNTIME_DIR/filler", 1, &["No space left"]);
    a.kill("KILL");
    a.take_over();
    a.reaches(&b);
    a.ibtun("link restart ibt0");
    for verb in ["del", "add"] {
        lab.sh.run(&format!("{} ip address {verb} 198.51.100.2/24 dev {}", lab.under, lab.wire));
    }
    a.reaches(&b);

    a.run("ip route add 10.20.0.0/16 via 10.9.0.2");
    let view = || {
        let link = (a.ibtun("link showconf ibt0"), a.status()["mtu"].take());
        (link, a.ibtun("neigh"), a.run("ip route"))
    };
    let before = view();
    for words in [
        "link set ibt0 mtu 9000",
        "link set ibt0 address none",
        "neigh add 10.9.0.3 lladdr 198.51.100.3 dev ibt0",
    ] {
        lab.sh.fails(&format!("ibtun -n {} {words}", a.ns), 2, &["No space left"]);
    }
    assert_eq!(view(), before);
    for node in [&a, &b] {
        node.ibtun("link del ibt0");
    }
}

#[test]
#[ignore = "needs root"]
fn the_files_of_a_daemon_that_was_killed_as_it_started_are_swept() {
    let lab = Lab::new();
    let (a, key) = (lab.site(1), lab.write("key", "a secret that is long enough"));
    let lease = Lease::take(&key);
    let daemon = format!("{} ibtun daemon {}", lab.under, a.arguments(&format!("key-file {key}")));
    let pid = lab.sh.run(&format!("{daemon} >/dev/null 2>&1 & echo $!"));
    lease.awaits_reader();
    lab.sh.run(&format!("kill -KILL {pid}"));
    until("the device to go", || !a.run("ip link").contains("ibt0"));
    // As if it had come further, and so had two daemons in another namespace, one of them just now.
    lab.sh.run(
        "cd $IBTUN_RUNTIME_DIR; touch $(basename *.lock .lock).sock
         touch -d '1 hour ago' 0-1.lock 0-1.sock; touch -d '1 hour' 0-2.lock",
    );
    a.start("");
    let kinds = lab.sh.run("ls $IBTUN_RUNTIME_DIR | sed 's/^[1-9].*\\.//' | xargs");
    assert_eq!(kinds, "0-2.lock json lock log sock\n");
}

#[test]
#[ignore = "needs root"]
fn each_cure_runs_for_a_link_that_is_named_like_a_keyword() {
    let lab = Lab::new();
    let a = lab.site(1);
    for name in ["dev", "name"] {
        lab.sh.run(&a.add("allow 198.51.100.2").replace("add ibt0", &format!("add name {name}")));
        cure(&a, &a, &format!("{name} is down"));
        a.run(&format!("ip address del 10.9.0.1/24 dev {name}"));
        cure(&a, &a, "has lost its address");
        let pid = a.json(&format!("link show dev {name}"))[0]["pid"].as_u64().unwrap();
        lab.sh.run(&format!("kill {pid}"));
        until("the daemon to end", || !lab.sh.is_running(pid));
        cure(&a, &a, "has no daemon");
        lab.sh.insist(&format!("{} ibtun -n {} doctor", lab.under, a.ns));
        a.ibtun(&format!("link del dev {name}"));
    }
}

#[test]
#[ignore = "needs root"]
fn a_setting_that_is_given_twice_gets_a_warning_and_the_later_value() {
    let lab = Lab::new();
    let a = lab.site(1);
    let said = lab.sh.run(&format!("{} queues 3", a.add("")));
    let warning = r#"`queues` is given twice; "3" is used, and "2" is not"#;
    assert_eq!(said, format!("ibtun: warning: {warning}\n"));
    assert_eq!(a.status()["settings"]["queues"], 3);
}

#[test]
#[ignore = "needs root"]
fn a_daemon_whose_program_was_replaced_is_taken_over_by_the_new_one() {
    let lab = Lab::new();
    let (a, b) = (lab.site(1), lab.link(2, ""));
    let program = lab.file("ibtun");
    let install =
        format!("install \"$(command -v ibtun)\" {program}.new; mv {program}.new {program}");
    lab.sh.run(&format!("{install}; {} {program} link add {}", lab.under, a.arguments("")));
    a.ibtun("link set ibt0 up");
    crate::lab::introduce(&[&a, &b]);
    let stream = Stream::start(&a, &b);
    lab.sh.run(&install);
    stream.flows();
    a.kill("TERM");
    lab.sh.run(&format!("{} {program} link add ibt0 netns {}", lab.under, a.ns));
    stream.end();
}

#[test]
#[ignore = "needs root"]
fn deleting_the_namespace_ends_the_daemon() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let pid = a.pid();
    lab.sh.run(&format!("ip netns del {}", a.ns));
    until("the daemon to end", || !lab.sh.is_running(pid));
    assert_eq!(lab.sh.run("ls \"$IBTUN_RUNTIME_DIR\""), "");
}

#[test]
#[ignore = "needs root"]
fn a_connection_that_came_while_descriptors_ran_out_is_taken_once_there_are_some() {
    let lab = Lab::new();
    // Only TCP needs a descriptor for each connection. The sender makes a single attempt.
    let [a, b] = lab.mesh(["fabric tcp peer-timeout 3600 queues 1"; 2]);
    let pid = b.pid();
    let limit = |count: u32| lab.sh.run(&format!("prlimit --pid {pid} --nofile={count}:"));
    limit(16);
    a.tries("ping -c 1 -W 0.1 10.9.0.2");
    let backlog = format!("{} ss -Hltn src 198.51.100.2:4755 | awk '{{ print $2 }}'", lab.under);
    until("the backlog", || lab.sh.run(&backlog) == "1\n");
    limit(1024);
    until("the connection", || a.peer(2)["state"] == "CONNECTED");
}
