//! Measures the figures in the documentation. `tools/bench` runs it, as root or in a guest.
//!
//! `compare` prints each sample as a line of JSON, and `report` turns those lines into a table and
//! files. They are apart because a guest cannot write to the host.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]
#![allow(clippy::cast_precision_loss)]

mod applications;
mod compare;
mod datagrams;
mod encryption;
mod ethernet;
mod faults;
mod handshakes;
mod ideal;
#[allow(unused)]
#[path = "../../tests/e2e/lab/mod.rs"]
mod lab;
mod links;
mod load;
mod rails;
mod receive;
mod relay;
mod report;
mod restart;
mod tables;

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["report", stem] => report::run(stem),
        ["compare", only @ ..] => compare::run(only),
        ["idle"] => faults::idle(),
        ["recovery"] => faults::recovery(),
        ["datagrams", role, address, size, window, seconds] => {
            let (size, window) = (size.parse().unwrap(), window.parse().unwrap());
            let time = std::time::Duration::from_secs(seconds.parse().unwrap());
            match *role {
                "serve" => datagrams::serve(address, size, window),
                _ => datagrams::send(address, size, window, time),
            }
        }
        ["tables"] => tables::run(),
        ["receive"] => receive::run(),
        ["ethernet"] => ethernet::run(),
        ["encryption", only @ ..] => encryption::run(only),
        ["handshakes"] => handshakes::run(),
        ["rails", ..] => rails::run(),
        ["restart"] => restart::run(),
        ["down"] => faults::down(),
        ["isolation"] => faults::isolation(),
        _ => eprintln!("This needs root and a network of its own: run tools/bench."),
    }
}
