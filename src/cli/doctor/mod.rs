//! `doctor`: finds what is wrong with this host and its links, and prints the command that fixes
//! it.
//!
//! People run fixes without reading them, so a fix must be harmless even if the diagnosis is wrong.
//! A fix never deletes a link, drops a value from a list, weakens encryption, or changes who may
//! join a network. Where only such a step would help, the message describes the choice instead.

mod certificates;
mod daemon;
mod files;
mod firewall;
mod handshake;
mod host;
mod ip_config;
mod link;
mod memlock;
mod path_mtu;
mod peers;
mod rdma;
mod report;
mod underlay;

use std::thread;

use crate::cli::grammar::{DoctorSubject, Options};
use crate::cli::namespaces;
use crate::cli::target::Target;
use crate::config::{Settings, file, store};
use crate::netdev::Namespace;
use crate::util::error::Failure;
use report::Report;

/// The most peers or paths that are tested at the same time.
const MAX_THREADS: usize = 32;

/// Runs all checks. Returns the report's text, and a failure if the report has a fault.
///
/// `caller` is the namespace in which the command was started, before `-n` took effect.
pub(super) fn run(
    subject: &DoctorSubject,
    caller: &Namespace,
    options: &Options,
) -> Result<(String, Option<Failure>), Failure> {
    let mut targets = Vec::new();
    let mut planned = None;
    match subject {
        DoctorSubject::Links(name) => {
            targets = Target::select_in(name.as_deref(), options.all)?;
        }
        DoctorSubject::Settings(changes) => planned = Some(Settings::default().with(changes)?),
        DoctorSubject::Config(path) => planned = Some(file::read(path)?.settings),
    }
    let mut report = Report::default();

    // A link on an adopted device runs without any capability.
    let is_adopted = |it: &Target| store::load(it.files()).is_ok_and(|saved| saved.settings.adopt);
    let only_adopted = !targets.is_empty() && targets.iter().all(is_adopted);
    let is_privileged = only_adopted || host::check_privileges(&mut report);
    host::check_tun(&mut report);

    let entered = options.netns.as_deref().and_then(|which| Namespace::open(which).ok());
    report.set_fix_namespace(entered.as_ref(), caller);
    if let Some(settings) = &planned {
        memlock::check_shell(&mut report, settings, 0);
        underlay::check_ports(&mut report, settings)?;
        files::check_credentials(&mut report, "the new link", settings, None);
    } else if targets.is_empty() {
        memlock::check_shell(&mut report, &Settings::default(), 0);
        rdma::check_all_ports(&mut report)?;
    } else {
        for target in &targets {
            let netns = target.netns().map(String::from).or(options.netns.clone());
            let options = Options { netns, ..options.clone() };
            report.set_netns(target.netns());
            let check = || link::check(&mut report, target, caller, is_privileged, &options);
            // A link that cannot be checked must not hide the findings about the others.
            if let Err(failure) = namespaces::within(target.netns(), check) {
                let dev = &target.info().name;
                report.fault("link", format!("cannot finish the checks of {dev}: {failure}"));
            }
        }
    }
    Ok(report.finish(options))
}

/// Calls `work` for each item, and returns the results in the same order. The calls run in
/// parallel, because a test of a peer can take seconds to fail.
fn parallel_map<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    let work = &work;
    let mut results = Vec::new();
    for batch in items.chunks(MAX_THREADS) {
        thread::scope(|scope| {
            let spawn = |item| thread::Builder::new().spawn_scoped(scope, move || work(item));
            let threads: Vec<_> = batch.iter().map(spawn).collect();
            for (item, thread) in batch.iter().zip(threads) {
                // If no thread could be started, this one does the work.
                let result = thread.ok().and_then(|thread| thread.join().ok());
                results.push(result.unwrap_or_else(|| work(item)));
            }
        });
    }
    results
}
