//! `metrics listen`, with slow clients and with daemons that hang or are gone.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use ibtun::api::Request;
use serde_json::json;

use crate::lab::{Lab, Node};

const ADDRESS: &str = "127.0.0.1:9755";

/// Starts the server in the node's namespace, and returns its process id.
fn serve(node: &Node<'_>, options: &str) -> u64 {
    let command = node.inside(&format!("ibtun {options} metrics listen {ADDRESS}"));
    let pid = node.lab.sh.run(&format!("{command} &>/dev/null & echo $!"));
    node.awaits_listener(9755);
    pid.trim().parse().unwrap()
}

fn send(node: &Node<'_>, text: &str) -> TcpStream {
    let mut client = node.within(|| TcpStream::connect(ADDRESS));
    client.write_all(text.as_bytes()).unwrap();
    client
}

fn request(node: &Node<'_>, line: &str) -> TcpStream {
    send(node, &format!("{line} HTTP/1.1\r\nHost: test\r\n\r\n"))
}

/// The status and the body of the response.
fn response(client: TcpStream) -> (u16, String) {
    let text = std::io::read_to_string(client).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").expect(&text);
    (head[9..12].parse().unwrap(), body.into())
}

fn get(node: &Node<'_>, path: &str) -> (u16, String) {
    response(request(node, &format!("GET {path}")))
}

#[test]
#[ignore = "needs root"]
fn the_pages_follow_links_as_they_come_and_go() {
    let lab = Lab::new();
    let a = lab.site(1);
    let pid = serve(&a, "");
    assert_eq!(get(&a, "/healthz"), (503, "there is no link\n".into()));
    assert_eq!(get(&a, "/metrics"), (200, String::new()));

    // A link that is down has no carrier, but its daemon answers.
    a.start("");
    assert_eq!(get(&a, "/healthz"), (200, "ok\n".into()));
    a.run(&format!("curl -sSf 'http://{ADDRESS}/metrics?a=b' | promtool check metrics"));
    assert!(get(&a, "/metrics").1.contains("ibtun_daemon_up{dev=\"ibt0\"} 1\n"));
    a.kill("KILL");
    assert_eq!(get(&a, "/healthz"), (503, "no daemon answers for ibt0\n".into()));
    assert!(get(&a, "/metrics").1.contains("ibtun_daemon_up{dev=\"ibt0\"} 0\n"));

    assert_eq!(get(&a, "/").0, 404);
    assert_eq!(response(request(&a, "POST /metrics")).0, 405);
    assert_eq!(response(request(&a, "HEAD /metrics")), (200, String::new()));
    assert_eq!(response(send(&a, "\u{1}\r\n\r\n")).0, 400);
    lab.sh.fails(&a.inside(&format!("ibtun metrics listen {ADDRESS}")), 2, &["in use"]);
    lab.sh.fails(
        &a.inside("ibtun metrics listen 192.0.2.9:1"),
        2,
        &["not an address of this host"],
    );
    assert!(lab.sh.is_running(pid));
}

#[test]
#[ignore = "needs root"]
fn the_server_ends_on_sigterm_as_the_first_process_of_a_container() {
    let lab = Lab::new();
    let a = lab.site(1);
    a.ends_on_sigterm_as_init(&format!("ibtun metrics listen {ADDRESS}"), || {
        a.awaits_listener(9755);
    });
}

#[test]
#[ignore = "needs root"]
fn clients_that_never_finish_keep_nobody_else_waiting_and_the_oldest_are_closed() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    serve(&a, "");
    let mut slow: Vec<_> = (0..200).map(|_| send(&a, "GET /metr")).collect();
    assert_eq!(get(&a, "/healthz").0, 200);
    // The server's own timeout would close it after a minute.
    slow[0].set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    assert_ne!(slow[0].read(&mut [0]).map_err(|it| it.kind()), Err(ErrorKind::WouldBlock));
    // The newest is still open, so the answer above did not wait for it.
    let mut newest = slow.pop().unwrap();
    newest.write_all(b"ics HTTP/1.0\r\n\r\n").unwrap();
    assert_eq!(response(newest).0, 200);
}

#[test]
#[ignore = "needs root"]
fn daemons_that_hang_hide_no_other_link_and_waiting_clients_share_one_question() {
    let lab = Lab::new();
    let [a, b, c] = lab.mesh(["", "", ""]);
    let sockets = [&b, &c].map(Node::control_socket);
    serve(&a, "-all");
    b.freeze();
    c.freeze();
    let clients: Vec<_> = (0..20).map(|_| request(&a, "GET /metrics")).collect();
    for client in clients {
        let (status, page) = response(client);
        let up = page.lines().filter(|line| line.starts_with("ibtun_daemon_up"));
        let up: String = up.map(|line| line.rsplit(' ').next().unwrap()).collect();
        assert_eq!((status, &*up), (200, "100"));
        assert!(page.contains("ibtun_peer_connected{dev=\"ibt0\",peer="));
    }
    for socket in sockets {
        let backlog =
            format!("{} ss -Hxl src {} | awk '{{ print $3 }}'", lab.under, socket.display());
        let questions: u32 = lab.sh.run(&backlog).trim().parse().unwrap();
        assert!((1..10).contains(&questions), "{questions}");
    }
}

#[test]
#[ignore = "needs root"]
fn all_daemons_are_asked_at_once_and_idle_clients_do_not_displace_the_one_that_waits() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    let answer = json!({ "Ok": a.hotline()(&Request::ShowLink) }).to_string();
    // The test takes the place of both daemons, and answers only when both have been asked.
    let listeners = [&a, &b].map(|node| {
        let socket = node.control_socket();
        node.kill("KILL");
        std::fs::remove_file(&socket).unwrap();
        UnixListener::bind(socket).unwrap()
    });
    serve(&a, "-all");
    let client = request(&a, "GET /healthz");
    let askers = listeners.map(|listener| listener.accept().unwrap().0);
    let mut idle: Vec<_> = (0..130).map(|_| send(&a, "")).collect();
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
    for mut asker in askers {
        BufReader::new(&asker).read_line(&mut String::new()).unwrap();
        asker.write_all(answer.as_bytes()).expect("the first question was given up");
    }
    assert_eq!(response(client), (200, "ok\n".into()));
}
