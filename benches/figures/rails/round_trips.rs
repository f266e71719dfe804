//! Requests and their answers on one TCP connection, over ports that fail or are slow.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::thread::{scope, sleep, spawn};
use std::time::{Duration, Instant};

use socket2::{Domain, Protocol, Socket, Type};

use super::{Carrier, compare};
use crate::lab::{Lab, Node, Switch};

/// The time from an answer to the next request.
const PAUSE: Duration = Duration::from_millis(5);
/// A request that takes this long ends its series.
const TIMEOUT: Duration = Duration::from_secs(3);

/// A connection to a thread that sends everything back.
fn connect(carrier: Carrier, [from, to]: &[Node<'_>; 2], address: IpAddr) -> TcpStream {
    let protocol = if carrier == Carrier::Mptcp { Protocol::MPTCP } else { Protocol::TCP };
    let [client, server] =
        [from, to].map(|it| it.within(|| Socket::new(Domain::IPV4, Type::STREAM, Some(protocol))));
    server.bind(&SocketAddr::from(([0; 4], 7)).into()).unwrap();
    server.listen(1).unwrap();
    client.connect(&SocketAddr::new(address, 7).into()).unwrap();
    let (echo, client) = (TcpListener::from(server).accept().unwrap().0, TcpStream::from(client));
    for stream in [&echo, &client] {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    }
    spawn(move || {
        let mut buffer = [0; 8192];
        while let Ok(len @ 1..) = (&echo).read(&mut buffer)
            && (&echo).write_all(&buffer[..len]).is_ok()
        {}
    });
    client
}

/// The times of this many requests of `size` bytes, in milliseconds and in ascending order.
fn requests(mut stream: &TcpStream, count: usize, size: usize) -> Vec<f64> {
    let mut bytes = vec![0; size];
    let mut times = Vec::new();
    for _ in 0..count {
        sleep(PAUSE);
        let start = Instant::now();
        let outcome = stream.write_all(&bytes).and_then(|()| stream.read_exact(&mut bytes));
        times.push(start.elapsed().as_secs_f64() * 1e3);
        if outcome.is_err() {
            break;
        }
    }
    times.sort_by(f64::total_cmp);
    times
}

/// Each figure is the worst of a round, in which the fault hits each port at each host. It comes so early
/// that ibtun has a connection on one path only.
pub fn gaps() {
    type Fault = fn(&Switch<'_>, &Node<'_>, u8);
    let faults: [(&str, Fault); 4] = [
        ("no fault", |_, _, _| {}),
        ("a cable is pulled", |switch, host, port| switch.plug(host, port, false)),
        ("a path goes silent", |switch, host, port| switch.silence(host, port, true)),
        ("a path goes silent in one direction", |switch, host, port| {
            switch.drop_from(host, port, Some(""));
        }),
    ];
    for (name, fault) in faults {
        compare(&format!("the longest round trip in ms when {name}"), |carrier| {
            let gap = |(host, port): (usize, u8)| {
                let lab = Lab::new();
                let switch = Switch::new(&lab);
                let (hosts, address) = carrier.pair(&switch, 2);
                let stream = connect(carrier, &hosts, address);
                requests(&stream, 10, 8);
                scope(|scope| {
                    let times = scope.spawn(|| requests(&stream, 100, 8));
                    fault(&switch, &hosts[host], port);
                    times.join().unwrap().pop().unwrap()
                })
            };
            [(0, 1), (0, 2), (1, 1), (1, 2)].map(gap).into_iter().fold(0.0, f64::max)
        });
    }
}

/// The median time of a request of 4,000 bytes, with one slow port and maybe others.
fn median(carrier: Carrier, ports: u8, slow: Option<u8>) -> f64 {
    let lab = Lab::new();
    let (hosts, address) = carrier.pair(&Switch::new(&lab), ports);
    for (host, port) in hosts.iter().filter_map(|host| slow.map(|port| (host, port))) {
        host.run(&format!("tc qdisc add dev eth{port} root tbf rate 2mbit burst 10k latency 1s"));
    }
    let stream = connect(carrier, &hosts, address);
    requests(&stream, 100, 4000);
    requests(&stream, 201, 4000)[100]
}

pub fn latency() {
    for slow in [1, 2] {
        let name =
            format!("a round trip on two ports, of which port {slow} is slow / on one fast port");
        compare(&name, |carrier| median(carrier, 2, Some(slow)) / median(carrier, 1, None));
    }
}
