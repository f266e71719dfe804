//! The text of `ibtun help`.

pub(super) fn text(object: &str) -> String {
    const SETTINGS: &str = include_str!("help/settings.txt");
    const MAIN: &str = include_str!("help/main.txt");
    match object {
        "link" => [include_str!("help/link.txt"), SETTINGS].concat(),
        "neighbour" | "neighbor" => include_str!("help/neigh.txt").into(),
        "peer" => include_str!("help/peer.txt").into(),
        "help" => MAIN.into(),
        _ => {
            let line = MAIN.lines().map(str::trim).find(|line| line.starts_with(object));
            let (usage, purpose) = line.and_then(|it| it.split_once("  ")).unwrap_or_default();
            let more = if matches!(object, "daemon" | "config") { SETTINGS } else { "" };
            format!("Usage: ibtun {usage}\n       {}\n\n{more}", purpose.trim())
                .trim_end()
                .to_owned()
                + "\n"
        }
    }
}
