use std::fmt;

use crate::sys;

/// The result of a plugin call.
pub type Result<T> = std::result::Result<T, Error>;

/// Which of NCCL's result codes an error becomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A CUDA call failed.
    Cuda,
    /// The system or a device failed.
    System,
    /// The plugin has a bug.
    Internal,
    /// An argument is wrong.
    Argument,
    /// The calls or the settings do not fit together.
    Usage,
    /// The peer, or the network to it, failed.
    Remote,
}

/// A failure, with the one message that the user will see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<(ErrorKind, String)>);

impl Error {
    /// An error of the given kind. Say what failed, between whom, and what to try.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new((kind, message.to_string())))
    }

    /// The kind given to [`Error::new`].
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    pub(crate) fn status(&self) -> sys::Status {
        match self.kind() {
            ErrorKind::Cuda => sys::CUDA_ERROR,
            ErrorKind::System => sys::SYSTEM_ERROR,
            ErrorKind::Internal => sys::INTERNAL_ERROR,
            ErrorKind::Argument => sys::INVALID_ARGUMENT,
            ErrorKind::Usage => sys::INVALID_USAGE,
            ErrorKind::Remote => sys::REMOTE_ERROR,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::System, error)
    }
}
