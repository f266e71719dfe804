//! Commands that are too large, and names and values that are long, reserved or unprintable.

use serde_json::json;

use crate::lab::{Lab, quote, until};

#[track_caller]
fn assert_printable(text: &str) {
    let is_printable = |line: &str| line.len() < 1000 && !line.contains(char::is_control);
    assert!(text.split('\n').all(is_printable), "{:.3000}", text.escape_debug().to_string());
}

#[test]
#[ignore = "needs root"]
fn a_command_that_is_over_a_limit_is_told_which() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let long = format!("{}.", "x".repeat(60)).repeat(3);
    for (command, words, limit) in [
        ("link set ibt0", &*format!("printf 'peer {long}n%s ' {{1..8000}}"), "1 MiB"),
        // This one is over the limit only as JSON.
        ("link set ibt0", "printf 'tos 1 %.0s' {1..90000}", "1 MiB"),
        ("link set ibt0", "printf 'peer n%s ' {1..81920}", "at most 8192"),
        ("link add b local ::1", "printf 'seed n%s ' {1..81920}", "at most 8192"),
        ("doctor", "printf 'local e%s ' {1..160}", "at most 16"),
        ("neigh add 10.9.0.2 dev ibt0", "printf 'lladdr n%s ' {1..160}", "16 endpoints"),
    ] {
        // The stack's limit is also that of a command line.
        let line = format!("ulimit -s 32768; ibtun -n {} {command} $({words})", a.ns);
        lab.sh.fails(&line, 1, &[limit]);
    }
}

#[test]
#[ignore = "needs root"]
fn an_error_is_one_short_line_whatever_it_quotes() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    for value in ["x".repeat(100_000), "x ".repeat(50_000), "a\x1b[2J\nb\u{9b}".into()] {
        let file = lab.write("bad.toml", &format!("local = '::1'\nlog = {}", json!(value)));
        let value = quote(&value);
        for command in [
            value.clone(),
            format!("link show {value}"),
            format!("link set ibt0 mtu {value}"),
            format!("link set ibt0 key-file {value}"),
            format!("link add b local ::1 netns {value}"),
            format!("peer del {value} dev ibt0"),
            format!("config check {value}"),
            format!("config check {file}"),
        ] {
            let (status, said) = lab.sh.attempt(&format!("ibtun -n {} {command}", a.ns));
            assert_printable(&said);
            assert!(status != 0 && said.lines().count() == 1, "{said}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn listings_and_the_log_escape_a_path_while_json_and_cures_keep_it() {
    let lab = Lab::new();
    let secret = "a secret that is long enough";
    let key = lab.write("k\x1b[2J\ne'y", &format!("none\n{secret}"));
    let settings =
        [key.clone(), lab.write("key", secret)].map(|it| format!("key-file {}", quote(&it)));
    let [a, b] = lab.mesh(settings.each_ref().map(String::as_str));
    assert_eq!(a.status()["settings"]["key-file"], key);
    assert_printable(&a.ibtun("-d link"));

    let said = lab.sh.attempt(&format!("ibtun -n {} doctor", a.ns)).1;
    assert_printable(&said);
    std::fs::write(&key, secret).unwrap();
    lab.sh.run(said.lines().find_map(|line| line.trim().strip_prefix("fix: ")).unwrap());
    a.reaches(&b);

    a.ibtun(&format!(
        "link reload ibt0 config {}",
        a.config_file(&format!("key-file = {}", json!(key)))
    ));
    a.config_file(&format!("log = '{}'", "x".repeat(100_000)));
    lab.sh.run(&format!("kill -HUP {}", a.pid()));
    until("the error", || a.log().contains("not reloaded"));
    assert_printable(&a.log());
}

#[test]
#[ignore = "needs root"]
fn a_name_that_cannot_work_is_refused_and_one_from_ip_is_shown_safely() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    for (name, why) in [
        ("help", "cannot be named"),
        ("name help", "cannot be named"),
        ("all", "cannot be named"),
        ("default", "cannot be named"),
        ("$'a\\xff'", "not UTF-8"),
        ("voilà", "as a space"),
    ] {
        lab.sh.fails(&a.inside(&format!("ibtun link add {name} fabric tcp local ::1")), 1, &[why]);
    }
    a.run("ip link set ibt0 down; ip link set ibt0 name $'a\\e\\xffb'");
    assert!(a.ibtun("-br link").starts_with("a\\u{1b}\u{fffd}b "));
    assert_eq!(a.json("link")[0]["ifname"], "a\x1b\u{fffd}b");
    let said = a.tries("ibtun doctor");
    assert!(said.contains("rename it"), "{said}");
    let heard = lab.write("heard", "");
    a.spawn(&format!("ibtun monitor >{heard}"));
    assert_printable(&(said + &a.ibtun("metrics") + &lab.sh.insist(&format!("grep LINK {heard}"))));

    a.run("ip link set $'a\\e\\xffb' name help");
    a.ibtun("link restart dev help");
    assert!(a.tries("ibtun doctor dev help").contains("help is down"));
    a.ibtun("link del dev help");
}

#[test]
#[ignore = "needs root"]
fn a_host_name_is_the_same_in_any_case() {
    let lab = Lab::new();
    // The underlay has no route to a name server.
    let a = lab.link(1, "peer Node2.invalid");
    a.ibtun("peer add node2.INVALID dev ibt0");
    assert_eq!(a.status()["settings"]["peer"], json!(["Node2.invalid"]));
    a.ibtun("peer del NODE2.invalid dev ibt0");
    assert_eq!(a.status()["settings"]["peer"], json!([]));
}
