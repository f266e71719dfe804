//! The text of `ibtun help`.

use crate::util::failure::Failure;

/// Has a mistake in a command of `object` point to that object's page, if it has its own.
pub(super) fn point_to_page(failure: Failure, object: &str) -> Failure {
    match object {
        "link" | "peer" | "fdb" | "daemon" | "doctor" | "selftest" => failure.with_help_on(object),
        "neighbour" | "neighbor" => failure.with_help_on("neigh"),
        _ => failure,
    }
}

pub(super) fn text(object: &str) -> String {
    const SETTINGS: &str = include_str!("help/settings.txt");
    const MAIN: &str = include_str!("help/main.txt");
    match object {
        "link" => [include_str!("help/link.txt"), SETTINGS].concat(),
        "neighbour" | "neighbor" => include_str!("help/neigh.txt").into(),
        "peer" => include_str!("help/peer.txt").into(),
        "fdb" => include_str!("help/fdb.txt").into(),
        "config" => [include_str!("help/config.txt"), SETTINGS].concat(),
        "doctor" => include_str!("help/doctor.txt").into(),
        "selftest" => include_str!("help/selftest.txt").into(),
        "help" => MAIN.into(),
        _ => {
            let line = MAIN.lines().map(str::trim).find(|line| line.starts_with(object));
            let (usage, purpose) = line.and_then(|it| it.split_once("  ")).unwrap_or_default();
            let more = if object == "daemon" { SETTINGS } else { "" };
            format!("Usage: ibtun {usage}\n       {}\n\n{more}", purpose.trim())
                .trim_end()
                .to_owned()
                + "\n"
        }
    }
}
