//! A hidden subcommand that sets variables and executes a command. `trunkline env` has Open MPI 4
//! start its daemons on other nodes through it, and their ranks inherit the variables.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Context;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

pub const SUBCOMMAND: &str = "with-env";
/// Between a name and its value. Open MPI 5 misparses a parameter whose value contains `=`.
const SEPARATOR: char = ':';
/// Open MPI splits an agent's command at spaces. Under ssh a shell then parses it, and under Slurm
/// none does. So values are encoded, not quoted.
const ENCODED_BYTES: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'_').remove(b'-');

#[derive(clap::Args)]
pub struct Arguments {
    /// NAME:VALUE, with VALUE percent-encoded
    #[arg(value_parser = decode_variable)]
    variables: Vec<(String, String)>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Returns a command line that runs `command` with `variables` set. `program` is this command.
pub fn wrap_command(
    program: &str,
    variables: &[(&str, String)],
    command: &str,
) -> anyhow::Result<String> {
    let mut line = format!("{} {SUBCOMMAND}", shlex::try_quote(program)?);
    for (name, value) in variables {
        line += &format!(" {name}{SEPARATOR}{}", utf8_percent_encode(value, ENCODED_BYTES));
    }
    Ok(format!("{line} -- {command}"))
}

fn decode_variable(argument: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = argument.split_once(SEPARATOR).context("expected NAME:VALUE")?;
    Ok((name.to_owned(), percent_decode_str(value).decode_utf8()?.into_owned()))
}

pub fn run(Arguments { variables, command }: Arguments) -> anyhow::Result<ExitCode> {
    let error = Command::new(&command[0]).args(&command[1..]).envs(variables).exec();
    Err(error).with_context(|| format!("cannot execute {:?}", command[0]))
}
