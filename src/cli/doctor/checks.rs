//! Which checks `doctor` makes.

use super::report::{Report, Status};
use super::{host, link, rails};
use crate::cli::namespaces;
use crate::cli::options::Options;
use crate::cli::target::Target;
use crate::config::{Changes, Settings, store};
use crate::netdev::Namespace;
use crate::util::failure::Failure;

/// The report, and a failure if it has a fault. `home` is the namespace of the caller, before `-n`.
pub(in crate::cli) fn run(
    name: Option<&str>,
    locals: &Changes,
    home: &Namespace,
    options: &Options,
) -> Result<(String, Option<Failure>), Failure> {
    let settings = Settings::default().with(locals)?;
    let (mut report, targets) = (Report::default(), Target::select_by(name, options)?);
    let is_adopted = |it: &Target| store::load(it.files()).is_ok_and(|saved| saved.settings.adopt);
    let needs_none = locals.is_empty() && !targets.is_empty() && targets.iter().all(is_adopted);
    let is_privileged = needs_none || host::privileges(&mut report);
    host::tun(&mut report);
    let entered = options.netns.as_deref().and_then(|which| Namespace::open(which).ok());
    report.set_cure_namespace(entered.as_ref(), home);
    if !locals.is_empty() {
        host::locked_memory(&mut report, &settings);
        rails::ports(&mut report, &settings)?;
    } else if targets.is_empty() {
        host::locked_memory(&mut report, &settings);
        host::underlay(&mut report, None, true)?;
    }
    for target in targets.iter().filter(|_| locals.is_empty()) {
        let netns = target.netns().map(String::from).or(options.netns.clone());
        let options = Options { netns, ..options.clone() };
        report.set_netns(target.netns());
        let examine = || link::examine(&mut report, target, home, is_privileged, &options);
        // A link that cannot be checked must not hide the findings about the others.
        if let Err(failure) = namespaces::within(target.netns(), examine) {
            let message = format!("cannot finish the checks of {}: {failure}", target.info().name);
            report.add(Status::Fault, "link", message, None, None);
        }
    }

    Ok(report.finish(options))
}
