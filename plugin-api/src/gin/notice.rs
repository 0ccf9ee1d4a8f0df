//! What `export_gin_notice!` expands to. Not for direct use.
#![allow(missing_docs, reason = "only the macro names these")]

use std::ffi::{CStr, c_char};

use crate::boundary::enter;
use crate::one_sided::Nccl;
use crate::sys::net::Opaque;
use crate::sys::rma::Init;
use crate::sys::{Logger, Status};
use crate::{Error, ErrorKind, logger};

pub trait Notice {
    const NAME: &'static CStr;

    fn text(nccl: &Nccl) -> String;
}

/// `ncclGin_v11_t`. NCCL copies its other calls, and makes none of them once `init` has failed.
#[repr(C)]
pub struct TableV11 {
    name: *const c_char,
    init: Init,
    others: [usize; 18],
}

// SAFETY: nobody writes the name.
unsafe impl Sync for TableV11 {}

unsafe extern "C" fn init<N: Notice>(_: *mut Opaque, _: u64, log: Option<Logger>) -> Status {
    enter("init", || {
        // SAFETY: NCCL's logger outlives its plugins.
        unsafe { logger::install(log, N::NAME) };
        Err(Error::new(ErrorKind::Usage, N::text(&Nccl::behind(log))))
    })
}

pub const fn v11<N: Notice>() -> TableV11 {
    TableV11 { name: N::NAME.as_ptr(), init: init::<N>, others: [0; _] }
}
