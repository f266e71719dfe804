//! The `ibtun` program.

fn main() -> std::process::ExitCode {
    ibtun::cli::main()
}
