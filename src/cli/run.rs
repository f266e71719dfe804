//! Running the command that the process was given.

use std::io::{self, Write};
use std::process::ExitCode;

use super::grammar::{self, Command};
use super::target::{Target, enter};
use super::{
    doctor, ensure, fdb, help, link, link_output, metrics, monitor, neighbour, peer, selftest,
    showconf, warnings,
};
use crate::api::Request;
use crate::config::{self, keys};
use crate::netdev::Namespace;
use crate::util::failure::Failure;

/// Runs the command that the process was given.
pub fn main() -> ExitCode {
    let Err(failure) = run().and_then(|text| print(&text)) else { return ExitCode::SUCCESS };
    warnings::print_error(&failure);
    failure.status.into()
}

fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.map_err(Failure::cannot("write the output")),
    }
}

fn run() -> Result<String, Failure> {
    let words = std::env::args_os().skip(1).map(|word| {
        word.into_string().map_err(|word| Failure::mistake(format!("{word:?} is not UTF-8 text")))
    });
    let (options, command) = grammar::parse(&words.collect::<Result<Vec<_>, _>>()?)?;
    warnings::print(&options.warnings);
    let home = // These may need the caller's name servers, or its underlay.
        matches!(command, Command::Doctor(..) | Command::PingPeer(..) | Command::ResetPeer(..)).then(Namespace::current);
    let home = || home.unwrap_or_else(Namespace::current).map_err(Failure::namespace("."));
    options.netns.as_deref().map(enter).transpose()?;
    let (nothing, select) =
        (|()| String::new(), |name: Option<String>| Target::select_by(name.as_deref(), &options));
    match command {
        Command::Help(object) => Ok(help::text(object)),
        Command::Version => Ok(format!("ibtun {}\n", env!("CARGO_PKG_VERSION"))),
        Command::Daemon(launch) => crate::daemon::run(&launch).map(nothing),
        Command::AddLink(launch, up) => link::add(&launch, up).map(nothing),
        Command::EnsureLink(launch, up) => {
            Ok(if ensure::run(&launch, up)? { "changed\n" } else { "" }.into())
        }
        Command::DeleteLink(name) => link::delete(&name).map(nothing),
        Command::WaitForLink(name, timeout) => link::wait(&name, timeout).map(nothing),
        Command::ShowLinks(name, only_up) => {
            let mut targets = select(name)?;
            targets.retain(|target| !only_up || target.info().is_up());
            link_output::show(&targets, &options)
        }
        Command::ShowConfig(name) => showconf::run(&name, &options),
        Command::Reload(name, file) => link::reload(&name, file.as_deref()).map(nothing),
        Command::Restart(name, changes) => {
            link::replace_daemon(&Target::named(&name)?, &Request::Restart { changes }).map(nothing)
        }
        Command::ShowNeighbours(name, only) => neighbour::show(&select(name)?, only, &options),
        Command::GetNeighbour(name, address) => {
            neighbour::get(&Target::named(&name)?, address, &options)
        }
        Command::ShowFdb(name) => fdb::show(name.as_deref(), &options),
        Command::FlushFdb(name) => fdb::flush(name.as_deref()).map(nothing),
        Command::ShowPeers(name) => peer::show(&select(name)?, &options),
        Command::PingPeer(name, endpoint, size) => {
            let target = Target::named(&name)?;
            peer::ping(&target, peer::look_up(&target, endpoint, &home()?)?, size, &options)
        }
        Command::ResetPeer(name, endpoint) => {
            let target = Target::named(&name)?;
            let endpoint = peer::look_up(&target, endpoint, &home()?)?;
            target.demand(&Request::ResetPeer { endpoint }).map(nothing)
        }
        Command::Change(name, request) => {
            link::change(&Target::named(&name)?, &request).map(nothing)
        }
        Command::Monitor(name) => monitor::run(name.as_deref(), &options).map(nothing),
        Command::Metrics(name) => metrics::show(&select(name)?),
        Command::Doctor(name, locals) => {
            let (text, failure) = doctor::run(name.as_deref(), &locals, &home()?, &options)?;
            print(&text).and(failure.map_or(Ok(String::new()), Err))
        }
        Command::SelfTest(changes) => {
            let (text, failure) = selftest::run(&changes, &options)?;
            print(&text).and(failure.map_or(Ok(String::new()), Err))
        }
        Command::CheckConfig(path) => {
            let saved = config::file::read(&path)?;
            warnings::print(&saved.warnings());
            keys::load_for(&saved.settings, None).map(|_| String::new())
        }
        Command::GenerateKey => Ok(format!("{}\n", blake3::Hash::from_bytes(keys::random()?))),
    }
}
