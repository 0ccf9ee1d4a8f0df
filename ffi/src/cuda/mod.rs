//! Just enough of the CUDA driver to allocate and copy device memory, and to share it between processes.
//!
//! Any of these calls can block for as long as a kernel waits, so make them on a thread that nobody needs.

mod allocation;
mod copy;
mod device;
mod mapping;

use std::ffi::{c_int, c_void};

pub use allocation::{DeviceMemory, Gpu, Mapped};
pub use copy::{Copier, Stretch};
pub use device::Device;
pub use mapping::{Mapping, Segment};

const LIBRARY: &[&str] = &["libcuda.so.1"];

type Handle = *mut c_void;

#[derive(Debug, thiserror::Error)]
pub enum CudaError {
    #[error("the CUDA driver did not load: {0}")]
    Load(String),
    #[error("{0} failed with CUDA error {1}")]
    Call(&'static str, c_int),
}

macro_rules! call {
    ($calls:expr, $name:ident($($argument:expr),*)) => {
        $crate::cuda::check(stringify!($name), ($calls.$name)($($argument),*))
    };
}
use call;

fn check(call: &'static str, code: c_int) -> Result<(), CudaError> {
    if code == 0 { Ok(()) } else { Err(CudaError::Call(call, code)) }
}
