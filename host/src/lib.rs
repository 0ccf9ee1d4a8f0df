//! Loads a plugin's table and calls it as NCCL would, for the tests and the `braid` command.
//!
//! The objects nest as NCCL's do: a [`Net`] has [`Context`]s, which make [`Listener`]s and comms, on which
//! [`Buffer`]s are registered as [`Region`]s. Each keeps its parent alive and closes when dropped; the
//! methods that consume one also report the plugin's answer. Data calls allocate nothing.
//!
//! ```no_run
//! use braid_host::{Net, traffic};
//!
//! let context = Net::load("braid")?.init()?;
//! let (mut send, mut recv) = context.pair(0, 0)?;
//! traffic::exchange(&mut send, &mut recv, &traffic::Plan::new(&[0, 8, 1 << 20], 30))?;
//! # Ok::<(), braid_host::Error>(())
//! ```

mod buffer;
mod builtin;
mod comm;
mod context;
mod cuda;
mod error;
pub mod gin;
mod library;
pub mod log;
mod net;
pub mod one_sided;
mod probe;
pub mod profiler;
mod properties;
mod region;
pub mod rma;
pub mod traffic;
mod wait;

pub use buffer::Buffer;
pub use builtin::Builtin;
pub use comm::{Comm, MAX_GROUP, Receiving, RecvComm, Request, SendComm, Sending, Sizes};
pub use context::{Context, Handle, Listener};
pub use cuda::Cuda;
pub use error::{Error, Result};
pub use library::exports;
pub use nccl_plugin_api::sys;
pub use net::{Net, Version};
pub use probe::Probe;
pub use properties::Properties;
pub use region::{Memory, Region, Registrar, Slice};
pub use wait::{PATIENCE, wait, wait_for};
