//! Just enough of NVML to read a GPU's NVLink and C2C counters.
//!
//! Drivers differ widely in what they have, so a missing function is an answer like any other.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use crate::dl::function_table;

/// `nvmlDevice_t` or `nvmlGpmSample_t`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(*mut c_void);

// SAFETY: NVML is thread-safe.
unsafe impl Send for Handle {}

/// `nvmlFieldValue_t`.
#[repr(C)]
#[derive(Default)]
pub struct FieldValue {
    pub field_id: c_uint,
    pub scope_id: c_uint,
    pub timestamp: i64,
    pub latency_usec: i64,
    pub value_type: c_int,
    pub status: c_int,
    pub value: u64,
}

/// `nvmlGpmMetric_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct GpmMetric {
    pub metric_id: c_uint,
    pub status: c_int,
    pub value: f64,
    pub names: [usize; 3],
}

/// `nvmlGpmMetricsGet_t`. Its array grows with NVML's releases (210 in CUDA 12.9), so this one has room to spare.
#[repr(C)]
pub struct GpmMetricsGet {
    pub version: c_uint,
    pub count: c_uint,
    pub samples: [Handle; 2],
    pub metrics: [GpmMetric; 1024],
}

function_table! {
    Calls;
    required {}
    optional {
        nvmlInit_v2 @ None => () -> c_int;
        nvmlDeviceGetCount_v2 @ None => (*mut c_uint) -> c_int;
        nvmlDeviceGetHandleByIndex_v2 @ None => (c_uint, *mut Handle) -> c_int;
        nvmlDeviceGetHandleByPciBusId_v2 @ None => (*const c_char, *mut Handle) -> c_int;
        nvmlDeviceGetUUID @ None => (Handle, *mut u8, c_uint) -> c_int;
        nvmlDeviceGetNvLinkState @ None => (Handle, c_uint, *mut c_int) -> c_int;
        nvmlDeviceGetC2cModeInfoV @ None => (Handle, *mut c_uint) -> c_int;
        nvmlDeviceGetFieldValues @ None => (Handle, c_int, *mut FieldValue) -> c_int;
        nvmlGpmQueryDeviceSupport @ None => (Handle, *mut [c_uint; 2]) -> c_int;
        nvmlGpmSampleAlloc @ None => (*mut Handle) -> c_int;
        nvmlGpmSampleFree @ None => (Handle) -> c_int;
        nvmlGpmSampleGet @ None => (Handle, Handle) -> c_int;
        nvmlGpmMetricsGet @ None => (*mut GpmMetricsGet) -> c_int;
    }
}

function_table! {
    CudaCalls;
    required {
        cuCtxGetDevice @ None => (*mut c_int) -> c_int;
        cuDeviceGetPCIBusId @ None => (*mut c_char, c_int, c_int) -> c_int;
    }
    optional {}
}

/// Payload over a GPU's NVLinks, in KiB.
pub const FIELD_NVLINK_SENT: c_uint = 138;
pub const FIELD_NVLINK_RECEIVED: c_uint = 139;
pub const FIELD_C2C_LINK_COUNT: c_uint = 170;
/// The scope that adds up all links.
pub const ALL_LINKS: c_uint = c_uint::MAX;

/// GPM's metrics of what is sent and received, in MiB a second.
pub const GPM_NVLINK: [c_uint; 2] = [61, 60];
pub const GPM_C2C: [c_uint; 2] = [100, 101];

const GPM_VERSION: c_uint = 1;
const MOST_NVLINKS: c_uint = 36;
const NOT_SUPPORTED: c_int = 3;

#[derive(Clone, Debug, thiserror::Error)]
pub enum NvmlError {
    #[error("NVML did not load: {0}")]
    Load(String),
    #[error("this driver's NVML has no {0}")]
    Missing(&'static str),
    #[error("{0} answered \"{text}\" ({1})", text = meaning(*.1))]
    Call(&'static str, c_int),
}

fn meaning(code: c_int) -> &'static str {
    match code {
        2 => "invalid argument",
        NOT_SUPPORTED => "not supported",
        4 => "no permission",
        6 => "not found",
        9 => "driver not loaded",
        13 => "function not found",
        15 => "GPU is lost",
        18 => "driver and library differ in version",
        19 => "in use",
        _ => "error",
    }
}

type Result<T> = std::result::Result<T, NvmlError>;

fn check(what: &'static str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(NvmlError::Call(what, code)) }
}

macro_rules! call {
    ($calls:expr, $name:ident($($argument:expr),*)) => {
        match $calls.$name {
            Some(function) => check(stringify!($name), function($($argument),*)),
            None => Err(NvmlError::Missing(stringify!($name))),
        }
    };
}

/// The library, initialised for good. Opening it reads the environment, so do that in a plugin's `init`.
#[derive(Clone)]
pub struct Nvml(Arc<Calls>);

#[derive(Clone)]
pub struct Gpu {
    calls: Arc<Calls>,
    handle: Handle,
}

/// A snapshot of a GPU's performance counters.
pub struct GpmSample {
    calls: Arc<Calls>,
    handle: Handle,
}

impl Nvml {
    pub fn open() -> Result<Self> {
        let calls = Calls::load(&["libnvidia-ml.so.1"]).map_err(NvmlError::Load)?;
        // SAFETY: it takes no arguments, and counts its callers.
        unsafe { call!(calls, nvmlInit_v2()) }.map(|()| Self(Arc::new(calls)))
    }

    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        let (mut count, mut handle) = (0, Handle(null_mut()));
        // SAFETY: each result points at a variable of the type that the call writes.
        unsafe {
            call!(self.0, nvmlDeviceGetCount_v2(&mut count))?;
            let gpu = |index| {
                call!(self.0, nvmlDeviceGetHandleByIndex_v2(index, &mut handle))?;
                Ok(Gpu { calls: self.0.clone(), handle })
            };
            (0..count).map(gpu).collect()
        }
    }

    /// The GPU of this thread's CUDA context, if it has one.
    pub fn current_gpu(&self) -> Option<Gpu> {
        let cuda = CudaCalls::load(&["libcuda.so.1"]).ok()?;
        let (mut device, mut address, mut handle) = (0, [0; 33], Handle(null_mut()));
        // SAFETY: as above; the address keeps its last zero.
        unsafe {
            check("", (cuda.cuCtxGetDevice)(&mut device)).ok()?;
            check("", (cuda.cuDeviceGetPCIBusId)(address.as_mut_ptr(), 32, device)).ok()?;
            call!(self.0, nvmlDeviceGetHandleByPciBusId_v2(address.as_ptr(), &mut handle)).ok()?;
        }
        Some(Gpu { calls: self.0.clone(), handle })
    }
}

impl Gpu {
    pub fn uuid(&self) -> Result<String> {
        let mut text = [0; 97];
        // SAFETY: the call writes at most the length that it is given.
        unsafe { call!(self.calls, nvmlDeviceGetUUID(self.handle, text.as_mut_ptr(), 96)) }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Whether any NVLink is up.
    pub fn has_nvlink(&self) -> Result<bool> {
        for link in 0..MOST_NVLINKS {
            let mut active = 0;
            // SAFETY: the call writes one integer.
            match unsafe { call!(self.calls, nvmlDeviceGetNvLinkState(self.handle, link, &mut active)) } {
                Ok(()) if active != 0 => return Ok(true),
                Ok(()) | Err(NvmlError::Call(_, NOT_SUPPORTED | 2)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Whether it is joined to its CPU by C2C.
    pub fn has_c2c(&self) -> Result<bool> {
        let mut enabled = 0;
        // SAFETY: the structure that the call writes is one integer.
        let mode = unsafe { call!(self.calls, nvmlDeviceGetC2cModeInfoV(self.handle, &mut enabled)) };
        match (mode, self.field(FIELD_C2C_LINK_COUNT, 0)) {
            (Ok(()), links) => Ok(enabled != 0 || links.is_ok_and(|links| links > 0)),
            (_, Ok(links)) => Ok(links > 0),
            (Err(NvmlError::Call(_, NOT_SUPPORTED)), _) | (_, Err(NvmlError::Call(_, NOT_SUPPORTED))) => {
                Ok(false)
            }
            (_, Err(error)) => Err(error),
        }
    }

    /// Reads a field that is a count.
    pub fn field(&self, field_id: c_uint, scope_id: c_uint) -> Result<u64> {
        let mut field = FieldValue { field_id, scope_id, ..FieldValue::default() };
        // SAFETY: there is one field, as stated.
        unsafe { call!(self.calls, nvmlDeviceGetFieldValues(self.handle, 1, &mut field)) }?;
        check("nvmlDeviceGetFieldValues", field.status)?;
        // The narrower members of the value's union leave the rest of it undefined.
        Ok(match field.value_type {
            1 | 5 => field.value & u64::from(u32::MAX),
            6 => field.value & u64::from(u16::MAX),
            _ => field.value,
        })
    }

    pub fn supports_gpm(&self) -> Result<bool> {
        let mut support = [GPM_VERSION, 0];
        // SAFETY: the structure is a version and the answer.
        unsafe { call!(self.calls, nvmlGpmQueryDeviceSupport(self.handle, &mut support)) }?;
        Ok(support[1] != 0)
    }

    pub fn gpm_sample(&self) -> Result<GpmSample> {
        let mut handle = Handle(null_mut());
        // SAFETY: the sample is allocated before it is filled, and freed when dropped.
        unsafe {
            call!(self.calls, nvmlGpmSampleAlloc(&mut handle))?;
            let sample = GpmSample { calls: self.calls.clone(), handle };
            call!(self.calls, nvmlGpmSampleGet(self.handle, handle)).map(|()| sample)
        }
    }
}

impl GpmSample {
    /// Two metrics, over the time since an earlier sample. That must be over 100 ms.
    pub fn since(&self, earlier: &Self, ids: [c_uint; 2]) -> Result<[f64; 2]> {
        let mut request = Box::new(GpmMetricsGet {
            version: GPM_VERSION,
            count: 2,
            samples: [earlier.handle, self.handle],
            metrics: [GpmMetric::default(); _],
        });
        [request.metrics[0].metric_id, request.metrics[1].metric_id] = ids;
        // SAFETY: both samples are live, and the request is at least as long as NVML's own.
        unsafe { call!(self.calls, nvmlGpmMetricsGet(&mut *request)) }?;
        let value = |metric: GpmMetric| check("nvmlGpmMetricsGet", metric.status).map(|()| metric.value);
        Ok([value(request.metrics[0])?, value(request.metrics[1])?])
    }
}

impl Drop for GpmSample {
    fn drop(&mut self) {
        // SAFETY: the sample is ours.
        let _ = unsafe { call!(self.calls, nvmlGpmSampleFree(self.handle)) };
    }
}
