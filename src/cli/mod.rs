//! The `ibtun` command, which is modelled on `ip`.
//!
//! `grammar` parses the arguments, and `run` dispatches the result. The code in `commands` finds a
//! link through `target` and asks its daemon, and the code in `output` formats the answer.
//! `doctor` and `selftest` are commands that are large enough for folders of their own.

mod commands;
mod doctor;
mod ensure;
mod grammar;
mod help;
mod namespaces;
mod output;
mod probe;
mod rdma_ports;
mod run;
mod selftest;
mod showconf;
mod target;

pub use run::main;
