//! Sends a TCP stream through the links, and checks every byte.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::{MAX_CHUNK, pattern_at};
use crate::cli::selftest::link::TestLink;
use crate::cli::selftest::pair::Pair;

/// Sends for this long, and returns the rate in bits per second.
pub(in crate::cli::selftest) fn measure(
    pair: &Pair<'_>,
    from: &TestLink,
    to: &TestLink,
    time: Duration,
) -> Result<f64, String> {
    let (sender, receiver) = connect(pair, from, to)?;
    let start = Instant::now();
    let (sent, arrived) = thread::scope(|scope| {
        let sending = thread::Builder::new().spawn_scoped(scope, || send(&sender, start + time));
        let receiving = thread::Builder::new().spawn_scoped(scope, || receive(&receiver));
        let ended = match (&sending, &receiving) {
            (Ok(_), Ok(receiving)) => pair.wait("the stream to end", || receiving.is_finished()),
            (Err(error), _) | (_, Err(error)) => Err(format!("cannot start a thread: {error}")),
        };
        // This wakes a thread that is still blocked on its socket.
        let _ = (sender.shutdown(Shutdown::Both), receiver.shutdown(Shutdown::Both));
        ended?;
        let arrived = outcome(receiving)?;
        Ok::<_, String>((outcome(sending)?, arrived))
    })?;
    if arrived != sent {
        return Err(format!("the stream lost data: {sent} bytes were sent, but {arrived} arrived"));
    }
    #[expect(clippy::cast_precision_loss, reason = "it is a rate")]
    Ok(arrived as f64 * 8.0 / start.elapsed().as_secs_f64())
}

fn outcome(
    thread: io::Result<thread::ScopedJoinHandle<'_, io::Result<u64>>>,
) -> Result<u64, String> {
    let joined = thread.and_then(|it| {
        it.join().map_err(|_| io::Error::other("a thread of the test has panicked"))?
    });
    joined.map_err(|error| error.to_string())
}

fn connect(
    pair: &Pair<'_>,
    from: &TestLink,
    to: &TestLink,
) -> Result<(TcpStream, TcpStream), String> {
    let cannot = |error| format!("cannot open a TCP connection through the links: {error}");
    let listener = to.open(|address| TcpListener::bind((address, 0)));
    let listener = listener.map_err(cannot)?;
    listener.set_nonblocking(true).map_err(cannot)?;
    let sender = begin_to_connect(from, listener.local_addr().map_err(cannot)?).map_err(cannot)?;
    let (receiver, _) =
        pair.wait_for("a TCP connection through the links", || Ok(listener.accept().ok()))?;
    Ok((sender, receiver))
}

fn begin_to_connect(from: &TestLink, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = from.open(|_| Socket::new(Domain::IPV4, Type::STREAM, None))?;
    socket.set_nonblocking(true)?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => socket.set_nonblocking(false)?,
    }
    Ok(socket.into())
}

/// Sends the pattern until the deadline, and returns the number of bytes sent.
fn send(mut socket: &TcpStream, until: Instant) -> io::Result<u64> {
    let mut position = 0;
    loop {
        socket.write_all(pattern_at(position, MAX_CHUNK))?;
        position += MAX_CHUNK as u64;
        if Instant::now() >= until {
            return socket.shutdown(Shutdown::Write).map(|()| position);
        }
    }
}

/// Checks the stream against the pattern until it ends, and returns the number of bytes received.
fn receive(mut source: impl Read) -> io::Result<u64> {
    let (mut position, mut buffer) = (0, vec![0; MAX_CHUNK]);
    loop {
        let len = match source.read(&mut buffer) {
            Ok(0) => return Ok(position),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        };
        if buffer.get(..len) != Some(pattern_at(position, len)) {
            return Err(io::Error::other(format!("the stream is corrupt after {position} bytes")));
        }
        position += len as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_bit_and_a_missing_piece_are_found() {
        let whole: Vec<_> = (0..30).flat_map(|n| pattern_at(n * 70_001, 70_001)).copied().collect();
        assert_eq!(receive(&whole[..]).unwrap(), whole.len() as u64);
        let (mut changed, mut cut) = (whole.clone(), whole);
        changed[2_000_000] ^= 1;
        cut.drain(65536..131_072);
        for bytes in [changed, cut] {
            assert!(receive(&bytes[..]).unwrap_err().to_string().contains("corrupt"));
        }
    }
}
