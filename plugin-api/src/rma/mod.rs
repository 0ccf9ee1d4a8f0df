//! The RMA plugin: puts, gets and signals, for NCCL's host API and its GIN proxy.

use std::task::Poll;

use crate::Result;
use crate::one_sided::contexts::SLOT_BITS;
use crate::one_sided::{OneSided, Window};

mod data;
#[doc(hidden)]
pub mod export;

/// Names an operation in flight: a number of the plugin's choice, of at most [`REQUEST_BITS`] bits.
///
/// NCCL abandons requests when it aborts, and nothing is called to free one.
pub type Request = u64;

/// How many bits of a [`Request`] come back.
pub const REQUEST_BITS: u32 = u64::BITS - SLOT_BITS;

/// What NCCL asks of a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// How many of NCCL's contexts it stands for. Nothing is ordered between them.
    pub contexts: usize,
    /// The traffic class that the application asked for.
    pub traffic_class: Option<u32>,
    /// Traffic goes only to ranks a multiple of this away. At least 1.
    pub stride: usize,
}

/// Which of NCCL's queues an operation is in. Neither number has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Which of [`Config::contexts`].
    pub index: usize,
    /// The other rank, which may be the caller.
    pub peer: usize,
}

/// A byte in a window. It may come from a kernel, and has not been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The window, by this rank's name for it.
    pub window: Window,
    /// How far into it.
    pub offset: u64,
}

/// The bytes of a put or a get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// Where they are read: at this rank for a put, and at the peer for a get.
    pub from: Place,
    /// Where they are written.
    pub to: Place,
    /// Up to 1 GiB. With zero, the places mean nothing.
    pub len: usize,
}

/// An atomic, wrapping add to 64 bits at the peer, which must not show before its put's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    /// The word.
    pub at: Place,
    /// What to add.
    pub add: u64,
    /// Whether it must also follow every earlier put on its [`Route`].
    pub strong: bool,
}

/// One-sided operations for NCCL. Export them with [`export_rma!`](crate::export_rma).
///
/// An operation cannot be refused, so queue it. An error ends the thread that drives the context.
pub trait Rma: OneSided {
    /// Makes a context. Collective.
    fn create_context(team: &Self::Team, config: &Config) -> Result<Self::Context>;

    /// Starts a put, which is done once its source may be reused.
    ///
    /// NCCL flushes with a put to its own rank in a strict window. That must pass through every NIC that may have
    /// written to this rank.
    fn put(context: &Self::Context, route: Route, bytes: Transfer, signal: Option<Signal>)
    -> Result<Request>;

    /// Starts a get, which is done once its bytes have arrived.
    fn get(context: &Self::Context, route: Route, bytes: Transfer) -> Result<Request>;

    /// Makes finished gets visible to the GPU. `None` means that there is nothing to wait for.
    fn flush(context: &Self::Context, route: Route, window: Option<Window>) -> Result<Option<Request>>;

    /// Whether an operation is done. NCCL asks about every open request in every pass, so keep it cheap. It must
    /// also make progress, since one caller waits here without calling [`OneSided::progress`].
    fn test(context: &Self::Context, request: Request) -> Result<Poll<()>>;
}

/// Exports a type that implements [`Rma`] as `ncclRmaPlugin_v13`, `_v14` and `_v15`.
#[macro_export]
macro_rules! export_rma {
    ($plugin:ty) => {
        $crate::export_one_sided!(
            $plugin,
            "ncclRmaPlugin_v13": $crate::sys::rma::TableV13 = rma::v13,
            "ncclRmaPlugin_v14": $crate::sys::rma::TableV14 = rma::v14,
            "ncclRmaPlugin_v15": $crate::sys::rma::TableV15 = rma::v15
        );
    };
}
