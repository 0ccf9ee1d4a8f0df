//! Write NCCL plugins in safe Rust.
//!
//! Implement [`net::Net`], name the type in [`export_net!`], and build a `cdylib`; likewise for [`rma`], [`gin`]
//! and [`profiler`].
//! Each macro exports every table version that this crate knows.
//!
//! An [`Error`] or a panic is written to NCCL's log and returned as a
//! result code; nothing unwinds into NCCL. Records of the `log` crate go to NCCL's log as well.
//!
//! Keep `panic = "unwind"`, and link with `-z nodelete`: NCCL unloads a plugin with its last communicator.
#![warn(missing_docs)]

mod boundary;
mod error;
pub mod gin;
mod logger;
pub mod net;
pub mod one_sided;
pub mod profiler;
pub mod rma;
pub mod sys;

pub use error::{Error, ErrorKind, Result};
