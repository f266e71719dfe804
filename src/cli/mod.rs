//! The command line, in the manner of `ip`.

mod grammar;
mod link;
mod link_output;
mod neighbour;
mod output;
mod peer;
mod target;

use std::io::{self, Write};
use std::process::ExitCode;

use crate::daemon::Failure;
use crate::netdev::Namespace;
use grammar::{Command, Options};
use target::Target;

const HELP: &str = include_str!("help.txt");

/// Runs the command that the process was given.
pub fn main() -> ExitCode {
    let printed = run().and_then(|text| match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.map_err(Failure::cannot("write the output")),
    });
    let Err(failure) = printed else { return ExitCode::SUCCESS };
    // There is nowhere else to say it.
    let _ = writeln!(io::stderr(), "ibtun: {failure}");
    failure.status.into()
}

fn run() -> Result<String, Failure> {
    let words = std::env::args_os().skip(1).map(|word| {
        word.into_string().map_err(|word| Failure::mistake(format!("{word:?} is not UTF-8 text")))
    });
    let (options, command) = grammar::parse(&words.collect::<Result<Vec<_>, _>>()?)?;
    if let Some(which) = &options.netns {
        Namespace::open(which).and_then(|it| it.enter()).map_err(Failure::namespace(which))?;
    }
    let nothing = |()| String::new();
    match command {
        Command::Help => Ok(HELP.into()),
        Command::Version => Ok(format!("ibtun {}\n", env!("CARGO_PKG_VERSION"))),
        Command::Daemon(launch) => launch.run().map(nothing),
        Command::AddLink(launch) => launch.spawn().map(nothing),
        Command::DeleteLink(name) => link::delete(&name).map(nothing),
        Command::WaitForLink(name, timeout) => link::wait(&name, timeout).map(nothing),
        Command::ShowLinks(name) => link_output::show(&Target::select(name.as_deref())?, &options),
        Command::ShowNeighbours(name, only) => {
            neighbour::show(&Target::select(name.as_deref())?, only, &options)
        }
        Command::ShowPeers(name) => peer::show(&Target::select(name.as_deref())?, &options),
        Command::Change(name, request) => Target::named(&name)?.change(&request).map(nothing),
    }
}
