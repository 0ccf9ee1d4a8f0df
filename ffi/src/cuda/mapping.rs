//! Another process's device memory, mapped into this one.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use super::{CudaError, Device, LIBRARY, call};
use crate::dl::function_table;

function_table! {
    MappingCalls;
    required {
        cuMemGetAddressRange_v2 @ None => (*mut u64, *mut usize, u64) -> c_int;
        cuMemRetainAllocationHandle @ None => (*mut u64, *mut c_void) -> c_int;
        cuMemExportToShareableHandle @ None => (*mut c_void, u64, c_int, u64) -> c_int;
        cuMemImportFromShareableHandle @ None => (*mut u64, *mut c_void, c_int) -> c_int;
        cuMemRelease @ None => (u64) -> c_int;
        cuMemAddressReserve @ None => (*mut u64, usize, usize, u64, u64) -> c_int;
        cuMemAddressFree @ None => (u64, usize) -> c_int;
        cuMemMap @ None => (u64, usize, usize, u64, u64) -> c_int;
        cuMemUnmap @ None => (u64, usize) -> c_int;
        cuMemSetAccess @ None => (u64, usize, *const Access, usize) -> c_int;
    }
    optional {}
}

const AS_DESCRIPTOR: c_int = 1;
const ON_DEVICE: c_int = 1;
const READ_AND_WRITE: c_int = 3;

#[repr(C)]
pub(crate) struct Access {
    location: c_int,
    ordinal: c_int,
    flags: c_int,
}

/// One allocation, as another process can import it.
pub struct Segment {
    pub fd: OwnedFd,
    pub len: usize,
}

/// Segments side by side.
pub struct Mapping {
    calls: MappingCalls,
    device: Arc<Device>,
    pub address: u64,
    pub len: usize,
    /// The lengths of those that are mapped.
    mapped: Vec<usize>,
}

impl Device {
    /// The allocations that hold a range, and where in the first it starts.
    pub fn export(&self, address: u64, len: u64) -> Result<(Vec<Segment>, u64), CudaError> {
        let (calls, _stay) = (MappingCalls::load(LIBRARY).map_err(CudaError::Load)?, self.enter()?);
        let (mut segments, mut lead, mut next) = (Vec::new(), None, address);
        while next < address + len {
            let (mut base, mut len, mut handle, mut fd) = (0, 0, 0, -1);
            // SAFETY: each result is writable, and a descriptor that the driver gives is ours.
            let fd = unsafe {
                call!(calls, cuMemGetAddressRange_v2(&mut base, &mut len, next))?;
                let inside = without_provenance_mut(usize::try_from(next).unwrap_or(0));
                call!(calls, cuMemRetainAllocationHandle(&mut handle, inside))?;
                let exported = call!(
                    calls,
                    cuMemExportToShareableHandle((&raw mut fd).cast(), handle, AS_DESCRIPTOR, 0)
                );
                (calls.cuMemRelease)(handle);
                exported.map(|()| OwnedFd::from_raw_fd(fd))?
            };
            if !(base..base + len as u64).contains(&next) {
                return Err(CudaError::Call("cuMemGetAddressRange", 0));
            }
            lead.get_or_insert(address.saturating_sub(base));
            segments.push(Segment { fd, len });
            next = base + len as u64;
        }
        Ok((segments, lead.unwrap_or(0)))
    }

    /// Lets this GPU read and write another process's segments.
    pub fn map(self: &Arc<Self>, segments: &[Segment]) -> Result<Mapping, CudaError> {
        let (calls, _stay) = (MappingCalls::load(LIBRARY).map_err(CudaError::Load)?, self.enter()?);
        let (mut address, len) = (0, segments.iter().fold(0, |sum, it| it.len.saturating_add(sum)));
        // SAFETY: each result is writable, the reserved range is ours, and the driver checks the lengths.
        unsafe {
            call!(calls, cuMemAddressReserve(&mut address, len, 0, 0, 0))?;
            let mut mapping = Mapping { calls, device: self.clone(), address, len, mapped: Vec::new() };
            let mut next = address;
            for segment in segments {
                let (calls, mut handle) = (&mapping.calls, 0);
                let fd = without_provenance_mut(segment.fd.as_raw_fd().cast_unsigned() as usize);
                call!(calls, cuMemImportFromShareableHandle(&mut handle, fd, AS_DESCRIPTOR))?;
                let mapped = call!(calls, cuMemMap(next, segment.len, 0, handle, 0));
                (calls.cuMemRelease)(handle);
                mapped?;
                mapping.mapped.push(segment.len);
                next += segment.len as u64;
            }
            let access = Access { location: ON_DEVICE, ordinal: self.ordinal, flags: READ_AND_WRITE };
            call!(mapping.calls, cuMemSetAccess(address, len, &access, 1)).map(|()| mapping)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (_stay, mut next) = (self.device.enter(), self.address);
        // SAFETY: the range is ours, and this is its last use.
        unsafe {
            for &len in &self.mapped {
                (self.calls.cuMemUnmap)(next, len);
                next += len as u64;
            }
            (self.calls.cuMemAddressFree)(self.address, self.len);
        }
    }
}
