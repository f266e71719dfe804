//! Standard error: the reason why a command has failed, and warnings, which do not fail it.

use std::fmt::Display;
use std::io::{self, Write};

use crate::util::printable;

pub(super) fn print(warnings: &[String]) {
    for warning in warnings {
        print_error(format_args!("warning: {warning}"));
    }
}

pub(super) fn print_error(message: impl Display) {
    // If this fails, there is nowhere else to say so.
    let _ = writeln!(io::stderr(), "ibtun: {}", printable::line(&message.to_string()));
}
