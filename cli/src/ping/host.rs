//! An agent, as the directing process sees it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;

use super::Options;
use super::orders::{MARK, Order, Outcome};
use crate::{launch, text};

/// Beyond a pair's own waits. A launcher may queue, or ask for a password.
const SLACK: Duration = Duration::from_secs(120);

pub struct Host {
    /// As the user gave it.
    pub name: Option<String>,
    agent: Child,
    answers: Receiver<String>,
    patience: Duration,
}

impl Host {
    /// With no name, the agent runs here.
    pub fn start(name: Option<&str>, options: &Options) -> Result<Self> {
        let here = std::env::current_exe().context("cannot find this command's own path")?;
        let mut command = match name {
            Some(name) => {
                remote(name, options.braid.as_deref().unwrap_or(&here.to_string_lossy()), &options.via)?
            }
            None => Command::new(here),
        };
        command.args(["ping", "--agent"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let failed =
            || format!("could not start {}; --via names another launcher", command.get_program().display());
        let failed = failed();
        let mut agent = command.spawn().context(failed)?;
        let output = BufReader::new(agent.stdout.take().context("the agent has no output")?);
        let (sender, answers) = mpsc::channel();
        thread::spawn(move || {
            let lines = output.split(b'\n').map_while(Result::ok);
            let mut marked =
                lines.filter_map(|it| Some(String::from_utf8_lossy(&it).split_once(MARK)?.1.to_owned()));
            marked.try_for_each(|answer| sender.send(answer))
        });
        Ok(Self { name: name.map(Into::into), agent, answers, patience: SLACK + 2 * options.timeout })
    }

    /// If the agent has gone, its missing answer tells of that.
    pub fn tell(&mut self, order: &Order) {
        if let (Some(input), Ok(line)) = (&mut self.agent.stdin, serde_json::to_string(order)) {
            let _ = input.write_all((line + "\n").as_bytes());
        }
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let name = self.name.as_deref().unwrap_or("this host");
        let line = match self.answers.recv_timeout(self.patience) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => bail!("{name} has not answered for {:?}", self.patience),
            Err(RecvTimeoutError::Disconnected) => bail!(
                "braid on {name} ended without an answer. Check that the launcher reaches the host and passes \
                 standard input on, and that braid is at the same path there; --via and --braid change those"
            ),
        };
        let answer: Outcome<T> = serde_json::from_str(&line)
            .with_context(|| format!("cannot read the answer of {name}; install the same Braid there"))?;
        answer.map_err(|why| anyhow!("on {name}: {}", text::tame(&why)))
    }
}

/// An agent ends when its input does.
impl Drop for Host {
    fn drop(&mut self) {
        drop(self.agent.stdin.take());
        let _ = braid_host::wait_for("the agent", Duration::from_secs(5), || {
            Ok(self.agent.try_wait().ok().flatten())
        });
        let _ = self.agent.kill().and_then(|()| self.agent.wait());
    }
}

fn remote(host: &str, braid: &str, via: &str) -> Result<Command> {
    ensure!(!host.is_empty() && !host.starts_with('-'), "{host:?} is not a host's name");
    let mut words = via.split_whitespace().map(|word| word.replace("{}", host));
    let program = words.next().context("--via names no launcher")?;
    let mut command = Command::new(&program);
    command.args(words).args((!via.contains("{}")).then_some(host));
    // Unlike other launchers, ssh hands its words to a shell.
    command.arg(if program.rsplit('/').next() == Some("ssh") { launch::quoted(braid) } else { braid.into() });
    Ok(command)
}
