//! The whole terminal, taken over and given back.

use std::io::{Write, stdin, stdout};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

/// The other screen, with no cursor and no wrapping of lines.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const USUAL_ROWS: u16 = 24;

pub enum Key {
    Quit,
    Scroll(isize),
}

/// Dropping it restores the terminal.
pub struct Screen {
    /// None if the input is not a terminal.
    modes: Option<Termios>,
    /// Readable once a signal asks us to end.
    signalled: UnixStream,
}

impl Screen {
    pub fn open() -> Result<Self> {
        let (signalled, alarm) = UnixStream::pair()?;
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
            signal_hook::low_level::pipe::register(signal, alarm.try_clone()?)?;
        }
        let screen = Self { modes: termios::tcgetattr(stdin()).ok(), signalled };
        if let Some(mut modes) = screen.modes.clone() {
            modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            modes.special_codes[SpecialCodeIndex::VMIN] = 1;
            // Suspended, it would leave the shell on this screen.
            modes.special_codes[SpecialCodeIndex::VSUSP] = 0;
            termios::tcsetattr(stdin(), OptionalActions::Now, &modes)?;
        }
        write!(stdout(), "{ENTER}")?;
        Ok(screen)
    }

    /// How many lines fit above the footer.
    fn page() -> u16 {
        let rows = termios::tcgetwinsize(stdout()).ok().map(|size| size.ws_row).filter(|&rows| rows > 1);
        rows.unwrap_or(USUAL_ROWS) - 1
    }

    /// Shows `view` from the line `first`, or from the last that still fills the screen. Gives that line.
    pub fn show(&mut self, view: &str, first: usize, footer: &str) -> Result<usize> {
        let page = usize::from(Self::page());
        let first = first.min(view.lines().count().saturating_sub(page));
        let has_colour = anstream::AutoStream::choice(&stdout()) != anstream::ColorChoice::Never;
        let lines = view.lines().skip(first).chain(std::iter::repeat("")).take(page).chain([footer]);
        let plain = |line| anstream::adapter::strip_str(line).to_string();
        let lines = lines.map(|line| if has_colour { format!("{line}\x1b[m") } else { plain(line) });
        let mut out = stdout().lock();
        write!(out, "\x1b[H\x1b[K{}", lines.collect::<Vec<_>>().join("\r\n\x1b[K"))?;
        out.flush()?;
        Ok(first)
    }

    /// The next key, if one comes before `due`.
    pub fn key(&mut self, due: Instant) -> Result<Option<Key>> {
        let (input, wait) = (stdin(), due.saturating_duration_since(Instant::now()).try_into()?);
        let mut watched = vec![PollFd::new(&self.signalled, PollFlags::IN)];
        watched.extend(self.modes.as_ref().map(|_| PollFd::new(&input, PollFlags::IN)));
        match poll(&mut watched, Some(&wait)) {
            Ok(0) => return Ok(None),
            Err(rustix::io::Errno::INTR) => return Ok(Some(Key::Scroll(0))),
            polled => polled?,
        };
        if !watched[0].revents().is_empty() {
            return Ok(Some(Key::Quit));
        }
        let mut keys = [0; 64];
        let length = rustix::io::read(&input, &mut keys).unwrap_or(0);
        let page = isize::try_from(Self::page())?;
        Ok(Some(match &keys[..length] {
            keys if keys.is_empty() || keys == b"\x1b" || keys.contains(&b'q') => Key::Quit,
            [.., b'j'] | [.., b'[' | b'O', b'B'] => Key::Scroll(1),
            [.., b'k'] | [.., b'[' | b'O', b'A'] => Key::Scroll(-1),
            [.., b' '] | [.., b'6', b'~'] => Key::Scroll(page),
            [.., b'b'] | [.., b'5', b'~'] => Key::Scroll(-page),
            _ => Key::Scroll(0),
        }))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write!(stdout(), "{LEAVE}").and_then(|()| stdout().flush());
        if let Some(modes) = &self.modes {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, modes);
        }
    }
}
