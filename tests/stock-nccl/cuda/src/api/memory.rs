//! Allocating, mapping, sharing and describing memory.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;

use super::devices::CURRENT;
use super::{Error, Out, Result};
use crate::memory::{self, Allocation, Mapping, PINNED, Properties};
use crate::stream;

/// `CUmemGenericAllocationHandle`: one count of an `Arc`.
#[repr(transparent)]
pub struct Handle(*const Allocation);

impl Handle {
    fn new(allocation: Arc<Allocation>) -> Self {
        Self(Arc::into_raw(allocation))
    }

    fn release(self) -> Arc<Allocation> {
        // SAFETY: the C caller gives back a handle that `new` made.
        unsafe { Arc::from_raw(self.0) }
    }

    fn get(self) -> Arc<Allocation> {
        Arc::clone(&std::mem::ManuallyDrop::new(self.release()))
    }
}

/// The start of `cudaPointerAttributes`.
#[repr(C)]
pub struct PointerAttributes {
    kind: c_int,
    device: c_int,
    device_address: usize,
    host_address: usize,
}

const UNREGISTERED: c_int = 0;
const HOST: c_int = 1;
const DEVICE: c_int = 2;

fn require_descriptor(handle_type: c_int) -> Result<()> {
    if handle_type == memory::HANDLE_DESCRIPTOR { Ok(()) } else { Err(Error::NotSupported) }
}

calls! {
    fn cuMemAddressFree | cuMemSetAccess | cudaMemPoolSetAttribute | cudaMemPoolDestroy() {}

    fn cudaMemPoolCreate(pool: Out<usize>) {
        pool.set(1);
    }

    fn cudaMalloc | cudaMallocFromPoolAsync | cuMemAlloc_v2(address: Out<usize>, bytes: usize) {
        address.set(memory::allocate(bytes, CURRENT.get())?);
    }

    fn cudaFree | cuMemFree_v2(address: usize) {
        memory::free(address)?;
    }

    fn cudaFreeAsync(address: usize, stream: usize) {
        stream::of(stream)?.push(move || memory::free(address).expect("cudaFreeAsync of a bad address"));
    }

    fn cuMemGetAllocationGranularity(bytes: Out<usize>) {
        bytes.set(memory::GRANULARITY);
    }

    fn cuMemAddressReserve(address: Out<usize>, bytes: usize, alignment: usize) {
        address.set(memory::reserve(bytes, alignment)?);
    }

    fn cuMemCreate(handle: Out<Handle>, bytes: usize, properties: &Properties) {
        handle.set(Handle::new(Allocation::create(bytes, *properties)?));
    }

    fn cuMemRelease(handle: Handle) {
        handle.release();
    }

    fn cuMemMap(base: usize, bytes: usize, offset: usize, handle: Handle) {
        memory::map(Mapping { base, bytes, allocation: handle.get(), legacy: false }, offset)?;
    }

    fn cuMemUnmap(base: usize, bytes: usize) {
        memory::unmap(base, bytes)?;
    }

    fn cuMemRetainAllocationHandle(handle: Out<Handle>, address: usize) {
        let mapping = memory::find(address)?;
        if mapping.legacy {
            return Err(Error::InvalidValue);
        }
        handle.set(Handle::new(mapping.allocation));
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<Properties>, handle: Handle) {
        properties.set(handle.get().properties);
    }

    fn cuMemGetAddressRange_v2(base: Out<usize>, bytes: Out<usize>, address: usize) {
        let mapping = memory::find(address).map_err(|_| Error::NotFound)?;
        base.set(mapping.base);
        bytes.set(mapping.bytes);
    }

    fn cuMemExportToShareableHandle(descriptor: Out<c_int>, handle: Handle, handle_type: c_int) {
        require_descriptor(handle_type)?;
        descriptor.set(handle.get().file.try_clone()?.into_raw_fd());
    }

    fn cuMemImportFromShareableHandle(handle: Out<Handle>, descriptor: BorrowedFd, handle_type: c_int) {
        require_descriptor(handle_type)?;
        handle.set(Handle::new(Allocation::import(descriptor.try_clone_to_owned()?.into())?));
    }

    /// The "dma-buf" is the memfd of the whole allocation, which is exact only if `address` is its base.
    fn cuMemGetHandleForAddressRange(descriptor: Out<c_int>, address: usize) {
        descriptor.set(memory::find(address)?.allocation.file.try_clone()?.into_raw_fd());
    }

    fn cuPointerGetAttribute(value: Out<c_int>, attribute: c_int, address: usize) {
        const MEMORY_TYPE: c_int = 2;
        const DEVICE_ORDINAL: c_int = 9;
        const LEGACY_IPC_CAPABLE: c_int = 10;
        let Mapping { allocation, legacy, .. } = memory::find(address)?;
        value.set(match attribute {
            MEMORY_TYPE if allocation.properties.on_device() => DEVICE,
            MEMORY_TYPE => HOST,
            DEVICE_ORDINAL => allocation.properties.device,
            LEGACY_IPC_CAPABLE => legacy.into(),
            _ => return Err(Error::NotSupported),
        });
    }

    fn cudaPointerGetAttributes(attributes: Out<PointerAttributes>, address: usize) {
        let (kind, device_address, host_address) = if memory::is_device(address) {
            (DEVICE, address, 0)
        } else if memory::is_pageable(address) {
            (UNREGISTERED, 0, address)
        } else {
            (HOST, address, address)
        };
        attributes.set(PointerAttributes { kind, device: CURRENT.get(), device_address, host_address });
    }

    fn cudaHostRegister | cuMemHostRegister_v2(address: usize, bytes: usize) {
        PINNED.lock().insert(address, bytes);
    }

    fn cudaHostUnregister | cuMemHostUnregister(address: usize) {
        PINNED.lock().remove(&address);
    }

    fn cudaHostGetDevicePointer | cuMemHostGetDevicePointer_v2(device_address: Out<usize>, address: usize) {
        device_address.set(address);
    }

    fn cudaHostAlloc | cuMemHostAlloc(address: Out<*mut c_void>, bytes: usize) {
        // SAFETY: the alignment is a power of two.
        let pages = unsafe { libc::memalign(memory::PAGE, bytes) };
        if pages.is_null() {
            return Err(Error::OutOfMemory);
        }
        PINNED.lock().insert(pages as usize, bytes);
        address.set(pages);
    }

    fn cudaFreeHost | cuMemFreeHost(address: *mut c_void) {
        PINNED.lock().remove(&(address as usize));
        // SAFETY: the caller gives back null, or what `cudaHostAlloc` gave.
        unsafe { libc::free(address) };
    }
}
