//! NCCL's plugin interface as C sees it. Only hosts that call a table, and this crate, need these types.
//!
//! Fields keep NCCL's names in snake case, and each type names the C type that it mirrors.

use std::ffi::{c_char, c_int, c_ulong, c_void};

pub mod gin;
pub mod net;
pub mod profiler;
pub mod rma;

/// `ncclResult_t`. An integer and not an enum, since foreign code may return anything.
pub type Status = c_int;

/// `ncclSuccess`.
pub const SUCCESS: Status = 0;
/// `ncclUnhandledCudaError`.
pub const CUDA_ERROR: Status = 1;
/// `ncclSystemError`.
pub const SYSTEM_ERROR: Status = 2;
/// `ncclInternalError`.
pub const INTERNAL_ERROR: Status = 3;
/// `ncclInvalidArgument`.
pub const INVALID_ARGUMENT: Status = 4;
/// `ncclInvalidUsage`.
pub const INVALID_USAGE: Status = 5;
/// `ncclRemoteError`.
pub const REMOTE_ERROR: Status = 6;

/// `NCCL_LOG_WARN`.
pub const LOG_WARN: c_int = 2;
/// `NCCL_LOG_INFO`.
pub const LOG_INFO: c_int = 3;
/// `NCCL_LOG_TRACE`.
pub const LOG_TRACE: c_int = 5;

/// The `INIT` subsystem of `NCCL_DEBUG_SUBSYS`.
pub const SUBSYSTEM_INIT: c_ulong = 0x1;
/// The `NET` subsystem of `NCCL_DEBUG_SUBSYS`.
pub const SUBSYSTEM_NET: c_ulong = 0x10;
/// Every subsystem.
pub const SUBSYSTEM_ALL: c_ulong = !0;

/// `ncclDebugLogger_t`, which formats like `printf`.
pub type Logger = unsafe extern "C" fn(
    level: c_int,
    subsystems: c_ulong,
    file: *const c_char,
    line: c_int,
    format: *const c_char,
    ...
);

/// `ncclProfilerCallback_t`.
pub type ProfilerCallback = unsafe extern "C" fn(
    event: *mut *mut c_void,
    action: c_int,
    parent: *mut c_void,
    plugin_id: i64,
    payload: *mut c_void,
) -> Status;
