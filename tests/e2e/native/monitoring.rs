//! Commands and monitoring go on working, and tell the truth, when a daemon is at one of its limits.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::net::{UnixListener, UnixStream};

use ibtun::api::Request;
use serde_json::json;

use crate::lab::{Lab, Node, Switch, until};
use crate::native::doctor::finding;

/// Checks that commands work on a daemon that is out of descriptors, and runs `doctor`'s cure.
fn works_and_names_the_shortage(node: &Node<'_>, limit: u64) {
    until("the shortage", || node.status()["out_of_descriptors"] == limit);
    let key = node.lab.write("key", "a secret that is long enough");
    node.ibtun(&format!("link set ibt0 mtu 2000 key-file {key}"));
    node.ibtun("link set ibt0 key-file none");
    node.run(
        "for n in {10..29}; do ibtun neigh add 10.9.0.$n lladdr 198.18.1.2 dev ibt0 & done; wait",
    );
    assert_eq!(node.ibtun("neigh").matches("lladdr 198.18.1.2:").count(), 20 + 1);
    assert!(node.ibtun("metrics").contains("ibtun_out_of_descriptors{dev=\"ibt0\"} 1"));
    until("the log", || node.log().contains("run out of file descriptors"));

    let found = finding(node.lab, &node.inside("ibtun -j doctor"), "run out of file descriptors");
    node.run(found["cure"].as_str().unwrap());
    assert!(node.status()["out_of_descriptors"].is_null());
}

#[test]
#[ignore = "needs root"]
fn commands_work_when_connections_have_taken_the_descriptors() {
    let lab = Lab::new();
    let [a, b] = Switch::new(&lab).pair(1, "local eth1 peer-timeout 600");
    lab.sh.run(&format!("prlimit --pid {} --nofile=96:", a.pid()));
    let connect = |_| TcpStream::connect("198.18.1.1:4755");
    let _connections: Vec<_> = b.within(|| (0..128).map(connect).collect());
    works_and_names_the_shortage(&a, 96);
    a.reaches(&b);
}

#[test]
#[ignore = "needs root"]
fn commands_work_when_the_limit_is_lowered_below_what_is_open_and_other_clients_are_silent() {
    let lab = Lab::new();
    let [a, b] = Switch::new(&lab).pair(1, "local eth1");
    let socket = a.control_socket();
    lab.sh.run(&format!("prlimit --pid {} --nofile=20:", a.pid()));
    let _silent: Vec<_> = (0..20).map(|_| UnixStream::connect(&socket).unwrap()).collect();
    works_and_names_the_shortage(&a, 20);
    a.reaches(&b);
}

#[test]
#[ignore = "needs root"]
fn one_monitor_too_many_is_refused_and_no_client_displaces_the_others() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let socket = a.control_socket();
    let next_event = |monitor: &mut BufReader<UnixStream>| monitor.lines().next().unwrap().unwrap();
    let subscribe = |_| {
        let mut monitor = BufReader::new(UnixStream::connect(&socket).unwrap());
        monitor.get_mut().write_all(b"\"monitor\"\n").unwrap();
        assert!(next_event(&mut monitor).contains("UP"));
        monitor
    };
    let mut monitors: Vec<_> = (0..128).map(subscribe).collect();
    lab.sh.fails(
        &a.inside("timeout 20 ibtun monitor"),
        2,
        &["cannot monitor ibt0", "128 monitors"],
    );

    let _silent: Vec<_> = (0..200).map(|_| UnixStream::connect(&socket).unwrap()).collect();
    a.ibtun("link set ibt0 mtu 2000");
    for monitor in &mut monitors {
        assert!(next_event(monitor).contains("\"mtu\":2000"));
    }
    monitors.pop();
    a.status();
    subscribe(128);
}

#[test]
#[ignore = "needs root"]
fn each_line_of_monitor_begins_with_the_time() {
    let lab = Lab::new();
    let (a, heard) = (lab.link(1, ""), lab.write("heard", ""));
    let now = || lab.sh.run("date -u +%FT%T.%6NZ").trim().to_owned();
    let before = now();
    a.spawn(&format!("ibtun monitor >{heard}"));
    let line = lab.sh.insist(&format!("grep LINK {heard}"));
    let (time, event) = line.split_once(' ').unwrap();
    assert!(*before <= *time && *time <= *now() && event.starts_with("[LINK] ibt0"), "{line}");
}

#[test]
#[ignore = "needs root"]
fn metrics_prints_the_rest_when_the_list_of_peers_fails() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let (socket, status) = (a.control_socket(), a.hotline()(&Request::ShowLink));
    a.kill("KILL");
    std::fs::remove_file(&socket).unwrap();
    // The test answers in the daemon's place, and breaks off its second answer.
    let listener = UnixListener::bind(socket).unwrap();
    let daemon = std::thread::spawn(move || {
        for answer in [json!({ "Ok": status }).to_string(), r#"{"Ok":[{"#.into()] {
            let mut client = listener.accept().unwrap().0;
            BufReader::new(&client).read_line(&mut String::new()).unwrap();
            client.write_all(answer.as_bytes()).unwrap();
        }
    });
    let said = a.ibtun("metrics");
    daemon.join().unwrap();
    assert!(said.contains("ibtun_drops_total") && said.contains("peers are left out"), "{said}");
}

#[test]
#[ignore = "needs root"]
fn a_link_with_damaged_state_hides_no_other_link() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    a.ibtun("link add other fabric tcp local 127.0.0.1");
    let state = a.control_socket().with_extension("json");
    a.kill("KILL");
    std::fs::write(state, "{").unwrap();
    assert!(a.ibtun("-br link").contains("\nother "));
    a.ibtun("neigh");
    let said = a.tries("ibtun doctor");
    assert!(said.contains("other is down") && !said.contains("link del"), "{said}");
}

#[test]
#[ignore = "needs root"]
fn statistics_leave_out_zeros_in_text_but_not_in_json() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    a.pings(&b);
    let text = a.ibtun("-s link") + &a.ibtun("-s peer");
    assert!(text.contains("tx_slots: posted ") && text.contains("rx_packets "), "{text}");
    assert!(["forged", "refusals", "reconnects"].iter().all(|it| !text.contains(it)), "{text}");
    assert!(a.count("drops", "forged") == 0 && a.peer(2)["reconnects"] == 0);
}

#[test]
#[ignore = "needs root"]
fn doctor_checks_only_the_link_that_is_named_and_has_a_page_of_help() {
    let lab = Lab::new();
    let [a, _b] = lab.mesh(["", ""]);
    a.ibtun("link add other fabric tcp local 127.0.0.1");
    assert!(a.tries("ibtun doctor").contains("other is down"));
    let said = a.ibtun("doctor dev ibt0");
    assert!(said.contains("ibt0 is up") && !said.contains("other"), "{said}");
    lab.sh.fails(&a.inside("ibtun doctor dev missing"), 1, &["no device missing"]);
    let help = a.ibtun("doctor help");
    assert!(help.contains("dev NAME") && help.contains("exit status"), "{help}");
}
