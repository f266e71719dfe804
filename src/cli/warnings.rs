//! Warnings, which go to standard error and do not fail a command.

use std::io::{self, Write};

pub(super) fn print(warnings: &[String]) {
    for warning in warnings {
        let _ = writeln!(io::stderr(), "ibtun: warning: {warning}");
    }
}
