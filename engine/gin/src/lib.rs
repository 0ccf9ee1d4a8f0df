//! The queues that GPU kernels post to, and the threads that drain them into the fabric's RMA lanes.
//!
//! A kernel is always waiting on this crate. So CUDA is called only while a context or a window is made or
//! destroyed, on the application's thread, and with no lock that a progress thread takes.
#![forbid(unsafe_code)]

mod contexts;
mod descriptor;
mod memory;
mod offer;
mod placement;
mod queues;
mod shape;
mod share;
mod team;
mod thread;

pub use contexts::Contexts;
pub use offer::Offer;
pub use placement::Placement;
pub use team::Team;
