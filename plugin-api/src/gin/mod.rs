//! The GIN plugin: memory through which a kernel starts network operations.

use crate::Result;
use crate::one_sided::OneSided;
use crate::sys::gin as sys;

#[doc(hidden)]
pub mod export;
#[doc(hidden)]
pub mod notice;

/// One of the kinds of device code in NCCL's headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(i32)]
pub enum Backend {
    /// Queues that a CPU drains.
    Proxy = sys::DEVICE_PROXY,
    /// An mlx5 NIC's own queues.
    Gdaki = sys::DEVICE_GDAKI,
    /// Queues for a NIC that reads the GPU's descriptors.
    Gpi = sys::DEVICE_GPI,
}

/// What NCCL asks of a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// How many of NCCL's contexts it stands for.
    pub contexts: usize,
    /// How many signals each has.
    pub signals: usize,
    /// How many counters each has.
    pub counters: usize,
    /// The depth that the application asked for; zero if it did not.
    pub queue_depth: usize,
    /// The traffic class that the application asked for.
    pub traffic_class: Option<u32>,
    /// Which layout the application's kernels expect, as numbered for [`Gin::BACKEND`].
    pub backend_version: usize,
    /// Traffic goes only to ranks a multiple of this away. At least 1.
    pub stride: usize,
}

/// What kernels get of a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceHandle {
    /// The device code that is to read it.
    pub backend: Backend,
    /// That backend's `netDeviceVersion`.
    pub version: i32,
    /// Where the GPU finds an entry for each of [`Config::contexts`]. The context owns that memory.
    pub address: usize,
    /// Whether NCCL is to start a thread that calls [`OneSided::progress`].
    pub needs_progress: bool,
}

/// GPU-initiated operations for NCCL. Export them with [`export_gin!`](crate::export_gin).
pub trait Gin: OneSided {
    /// What the devices report. From 2.30.7, NCCL passes over a plugin that reports [`Backend::Proxy`].
    const BACKEND: Backend;
    /// Whether a signal can follow every earlier put to its peer.
    const STRONG_SIGNALS: bool;
    /// Whether any word of a window can be a signal.
    const VA_SIGNALS: bool;

    /// Makes a context. Collective.
    fn create_context(team: &Self::Team, config: &Config) -> Result<(Self::Context, DeviceHandle)>;
}

/// Exports a type that implements [`Gin`] as `ncclGinPlugin_v14`.
#[macro_export]
macro_rules! export_gin {
    ($plugin:ty) => {
        $crate::export_one_sided!($plugin, "ncclGinPlugin_v14": $crate::sys::gin::TableV14 = gin::v14);
    };
}

/// Exports a type that implements [`Rma`](crate::rma::Rma) as `ncclGinPlugin_v13`, of the proxy type.
///
/// NCCL 2.30.4 runs its own proxy over that table. Later releases take version 14 if the library has it.
#[macro_export]
macro_rules! export_gin_proxy {
    ($plugin:ty) => {
        $crate::export_one_sided!($plugin, "ncclGinPlugin_v13": $crate::sys::gin::TableV13 = rma::v13);
    };
}

/// Exports an `ncclGinPlugin_v11` that only logs the text that a `fn(&Nccl) -> String` gives, and declines.
///
/// NCCL 2.29 knows neither later table, and would pass over the library without a warning.
#[macro_export]
macro_rules! export_gin_notice {
    ($name:expr, $text:expr) => {
        const _: () = {
            struct ThisNotice;

            impl $crate::gin::notice::Notice for ThisNotice {
                const NAME: &'static ::std::ffi::CStr = $name;

                fn text(nccl: &$crate::one_sided::Nccl) -> String {
                    $text(nccl)
                }
            }

            #[unsafe(export_name = "ncclGinPlugin_v11")]
            static TABLE: $crate::gin::notice::TableV11 = $crate::gin::notice::v11::<ThisNotice>();
        };
    };
}
