//! The program's entry point: parses the arguments, runs the command, and prints its output.

use std::path::Path;
use std::process::ExitCode;
use std::time::SystemTime;

use super::commands::{cert, link, metrics, monitor, neighbour, peer, peer_selection};
use super::grammar::Options;
use super::grammar::{self, Command};
use super::output::{print, print_error, print_warnings};
use super::target::Target;
use super::{doctor, ensure, help, namespaces, selftest, showconf};
use crate::api::Request;
use crate::config::{self, credentials, keys};
use crate::netdev::Namespace;
use crate::util::error::Failure;

/// Runs the command in the process's arguments, and returns its exit status.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            print_error(&failure);
            failure.status.into()
        }
    }
}

fn run() -> Result<(), Failure> {
    let (options, command) = grammar::parse(&arguments()?)?;
    print_warnings(&options.warnings);

    // These commands may need the caller's name servers or underlay, so the caller's namespace is
    // opened before `-n` leaves it.
    let needs_caller = matches!(
        command,
        Command::Doctor(..)
            | Command::ShowPeer(..)
            | Command::PingPeer(..)
            | Command::ResetPeer(..)
    );
    let caller = needs_caller.then(Namespace::current);
    if let Some(netns) = &options.netns {
        namespaces::enter(netns)?;
    }
    let caller = || caller.unwrap_or_else(Namespace::current).map_err(Failure::namespace("."));
    dispatch(command, &options, caller)
}

fn arguments() -> Result<Vec<String>, Failure> {
    let not_text = |word| Failure::mistake(format!("the argument {word:?} is not UTF-8 text"));
    std::env::args_os().skip(1).map(|word| word.into_string().map_err(not_text)).collect()
}

/// Runs one command. `caller` returns the namespace in which the program was started.
fn dispatch(
    command: Command,
    options: &Options,
    caller: impl FnOnce() -> Result<Namespace, Failure>,
) -> Result<(), Failure> {
    let select = |name: Option<String>| Target::select_in(name.as_deref(), options.all);
    match command {
        Command::Help(object) => print(&help::text(object)),
        Command::Version => print(&format!("ibtun {}\n", env!("CARGO_PKG_VERSION"))),
        Command::Daemon(launch) => crate::daemon::run(&launch),
        Command::AddLink(launch, up) => link::add(&launch, up),
        Command::EnsureLink(launch, up) => {
            let has_changed = ensure::run(&launch, up)?;
            print(if has_changed { "changed\n" } else { "" })
        }
        Command::DeleteLink(name) => link::delete(&name),
        Command::WaitForLink(name, timeout) => link::wait(&name, timeout),
        Command::ShowLinks(name, only_up) => print(&link::show(&select(name)?, only_up, options)?),
        Command::ShowConfig(name) => print(&showconf::run(&name, options)?),
        Command::Reload(name, file) => link::reload(&name, file.as_deref()),
        Command::Restart(name, changes) => {
            link::restart(&Target::named(&name)?, &Request::Restart { changes })
        }
        Command::ShowNeighbours(name, only) => {
            print(&neighbour::show(&select(name)?, only, options)?)
        }
        Command::GetNeighbour(name, address) => {
            print(&neighbour::get(&Target::named(&name)?, address, options)?)
        }
        Command::ShowFdb(name) => print(&neighbour::show_fdb(name.as_deref(), options)?),
        Command::FlushFdb(name) => neighbour::flush_fdb(name.as_deref()),
        Command::ShowPeers(name) => print(&peer::show(&select(name)?, options)?),
        Command::ShowPeer(name, word) => {
            print(&peer::show_one(name.as_deref(), &word, &caller()?, options)?)
        }
        Command::DeletePeer(name, endpoint) => {
            let target = Target::named(&name)?;
            let endpoint = peer_selection::to_delete(&target, endpoint)?;
            link::change(&target, &Request::DeletePeer { endpoint })
        }
        Command::PingPeer(name, endpoint, size) => {
            let target = Target::named(&name)?;
            let endpoint = peer_selection::resolve(&target, endpoint, &caller()?)?;
            print(&peer::ping(&target, endpoint, size, options)?)
        }
        Command::ResetPeer(name, endpoint) => {
            let target = Target::named(&name)?;
            let endpoint = peer_selection::resolve(&target, endpoint, &caller()?)?;
            target.ask_or_fail(&Request::ResetPeer { endpoint })
        }
        Command::Change(name, request) => link::change(&Target::named(&name)?, &request),
        Command::Monitor(name) => monitor::run(name.as_deref(), options),
        Command::Metrics(name) => print(&metrics::show(&select(name)?)?),
        Command::ServeMetrics(address) => {
            let all = options.all;
            metrics::server::run(address, move || Target::select_in(None, all))
        }
        Command::Doctor(subject) => {
            let (text, failure) = doctor::run(&subject, &caller()?, options)?;
            print(&text)?;
            failure.map_or(Ok(()), Err)
        }
        Command::SelfTest(changes) => {
            let (text, failure) = selftest::run(&changes, options)?;
            print(&text)?;
            failure.map_or(Ok(()), Err)
        }
        Command::CheckConfig(path) => check_config(&path),
        Command::Cert(command) => print(&cert::run(command, options)?),
        Command::GenerateKey => print(&format!("{}\n", blake3::Hash::from_bytes(keys::random()?))),
    }
}

/// `config check`: reads a config file, and the files that it names.
fn check_config(path: &Path) -> Result<(), Failure> {
    let saved = config::file::read(path)?;
    print_warnings(&saved.warnings());
    let credentials = credentials::load_for(&saved.settings, None)?;
    let paths = saved.settings.credential_paths();
    print_warnings(credentials::own_fault(&credentials, &paths, SystemTime::now()).as_slice());
    Ok(())
}
