//! Messages on TCP sockets: how they are framed and matched, and when one socket is too few.

mod backlog;
mod header;
mod posted;

pub use backlog::{Backlog, Sample};
pub use header::{Header, Stripes};
pub use posted::{Claim, Posted};
