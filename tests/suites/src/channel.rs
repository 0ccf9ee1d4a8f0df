//! The channel between a test process and its child, which stands in for NCCL's bootstrap.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use braid_host::{Context, RecvComm, SendComm};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Carries values both ways, in order. Any failure is a panic.
pub struct Channel {
    socket: BufReader<UnixStream>,
    deadline: Option<Instant>,
}

impl Channel {
    pub(crate) fn new(socket: UnixStream, deadline: Option<Instant>) -> Self {
        Self { socket: BufReader::new(socket), deadline }
    }

    /// Sends a value.
    #[track_caller]
    pub fn send<T: Serialize>(&mut self, value: &T) {
        let line = serde_json::to_string(value).expect("the value serialises") + "\n";
        self.socket.get_mut().write_all(line.as_bytes()).expect("the other process is listening");
    }

    /// Waits for the next value.
    #[track_caller]
    pub fn recv<T: DeserializeOwned>(&mut self) -> T {
        if let Some(deadline) = self.deadline {
            let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
            self.socket.get_ref().set_read_timeout(Some(left)).expect("a socket takes a timeout");
        }
        let mut line = String::new();
        let read = self.socket.read_line(&mut line).expect("the other process answers before its deadline");
        assert!(read > 0, "the other process ended without answering");
        serde_json::from_str(&line).expect("the other process sends the expected type")
    }

    /// Whether [`Channel::recv`] would return at once.
    pub fn has_message(&self) -> bool {
        let mut socket =
            libc::pollfd { fd: self.socket.get_ref().as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one local entry.
        !self.socket.buffer().is_empty() || unsafe { libc::poll(&mut socket, 1, 0) } > 0
    }

    /// Returns once the other process has called this too.
    #[track_caller]
    pub fn sync(&mut self) {
        self.send(&());
        self.recv::<()>();
    }

    /// Accepts, on `device`, the connection that the other process makes with [`Channel::connect`].
    #[track_caller]
    pub fn accept(&mut self, context: &Context, device: usize) -> braid_host::Result<RecvComm> {
        let (listener, handle) = context.listen(device)?;
        self.send(&handle);
        listener.accept()
    }

    /// Connects `device` to the other process, which calls [`Channel::accept`].
    #[track_caller]
    pub fn connect(&mut self, context: &Context, device: usize) -> braid_host::Result<SendComm> {
        context.connect(device, self.recv())
    }
}
