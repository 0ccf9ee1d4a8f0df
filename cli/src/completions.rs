//! `braid completions`.

use anyhow::Result;
use clap_complete::Shell;

use crate::text;

/// Print the script that completes this command in a shell
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  source <(braid completions bash)
  braid completions zsh > ~/.zfunc/_braid
  braid completions fish > ~/.config/fish/completions/braid.fish")]
pub struct Options {
    /// The shell
    shell: Shell,
}

pub fn run(options: &Options, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "braid", &mut script);
    text::print(String::from_utf8(script)?)
}
