//! Devices, contexts, versions and entry points.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};

use super::{Error, Out, Text};
use crate::{gpus, record, redirect};

const VERSION: c_int = 13000;
const MULTIPROCESSORS: c_int = 132;
/// A context is this plus its device.
const FIRST_CONTEXT: usize = 0x1000;

thread_local! {
    pub(super) static CURRENT: Cell<c_int> = const { Cell::new(0) };
    static PUSHED: RefCell<Vec<c_int>> = const { RefCell::new(Vec::new()) };
}

fn context_of(device: c_int) -> usize {
    FIRST_CONTEXT + device as usize
}

fn enter(context: usize) {
    if context != 0 {
        CURRENT.set((context - FIRST_CONTEXT) as c_int);
    }
}

/// The runtime and the driver number attributes alike. `SIM_ATTR_<number>` overrides one.
fn attribute(number: c_int) -> c_int {
    const MULTIPROCESSOR_COUNT: c_int = 16;
    const MAJOR: c_int = 75;
    const MINOR: c_int = 76;
    const SHARED_MEMORY_PER_BLOCK: c_int = 97;
    const VIRTUAL_MEMORY: c_int = 102;
    const DESCRIPTOR_HANDLES: c_int = 103;
    const RDMA_WITH_VIRTUAL_MEMORY: c_int = 110;
    const RDMA: c_int = 116;
    const WIDE_STREAM_OPERATIONS: c_int = 122;
    const DMA_BUF: c_int = 124;
    let default = match number {
        MULTIPROCESSOR_COUNT => MULTIPROCESSORS,
        MAJOR => gpus::compute_capability().0,
        MINOR => gpus::compute_capability().1,
        SHARED_MEMORY_PER_BLOCK => 227 << 10,
        VIRTUAL_MEMORY | DESCRIPTOR_HANDLES | WIDE_STREAM_OPERATIONS => 1,
        RDMA | RDMA_WITH_VIRTUAL_MEMORY | DMA_BUF => 1,
        _ => 0,
    };
    let value = gpus::setting(&format!("SIM_ATTR_{number}"), default);
    record(format!("attribute{number}={value}"));
    value
}

/// NCCL asks for calls that it never makes, so a missing one fails only when it is made.
fn entry_point(name: &Text) -> usize {
    let name = name.get().to_string_lossy();
    redirect::driver_call(&name).unwrap_or_else(|| redirect::trap(&name))
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaGetErrorString(_: c_int) -> *const c_char {
    c"simulated runtime error".as_ptr()
}

calls! {
    fn cuInit | cudaGetLastError | cudaFuncSetAttribute | cuDevicePrimaryCtxRelease_v2() {}

    fn cuGetErrorString | cuGetErrorName(_error: c_int, text: Out<*const c_char>) {
        text.set(c"simulated driver error".as_ptr());
    }

    fn cudaDriverGetVersion | cuDriverGetVersion(version: Out<c_int>) {
        version.set(gpus::setting("SIM_DRIVER", VERSION));
    }

    fn cudaRuntimeGetVersion(version: Out<c_int>) {
        version.set(VERSION);
    }

    fn cudaGetDeviceCount | cuDeviceGetCount(count: Out<c_int>) {
        count.set(gpus::count());
    }

    fn cuDeviceGet(device: Out<c_int>, index: c_int) {
        device.set(index);
    }

    fn cudaGetDevice | cuCtxGetDevice(device: Out<c_int>) {
        device.set(CURRENT.get());
    }

    fn cudaSetDevice(device: c_int) {
        CURRENT.set(device);
    }

    fn cudaDeviceGetAttribute | cuDeviceGetAttribute(value: Out<c_int>, number: c_int) {
        value.set(attribute(number));
    }

    /// The offsets are those of CUDA 13's `cudaDeviceProp`.
    fn cudaGetDeviceProperties(properties: Out<[u8; 1008]>) {
        let (major, minor) = gpus::compute_capability();
        properties.set_text("Host-memory double", 1008);
        properties.set_field(288, 4_usize << 30);
        properties.set_field(360, [major, minor]);
        properties.set_field(384, MULTIPROCESSORS);
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: c_int) {
        uuid.set_text(&format!("{:.10}/{device}", std::env::var("NCCL_HOSTID").unwrap_or_default()), 16);
    }

    fn cudaDeviceGetPCIBusId | cuDeviceGetPCIBusId(address: Out<c_char>, room: c_int, device: c_int) {
        address.set_text(&format!("0000:{:02x}:00.0", gpus::bus(device)), room as usize);
    }

    fn cudaDeviceGetByPCIBusId(device: Out<c_int>, address: Text) {
        device.set(gpus::at_address(address.get()).ok_or(Error::InvalidValue)?);
    }

    fn cudaDeviceCanAccessPeer(can: Out<c_int>) {
        can.set(1);
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: c_int) {
        context.set(context_of(device));
    }

    fn cuCtxGetCurrent(context: Out<usize>) {
        context.set(context_of(CURRENT.get()));
    }

    fn cuCtxSetCurrent(context: usize) {
        enter(context);
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        PUSHED.with_borrow_mut(|pushed| pushed.push(CURRENT.get()));
        enter(context);
    }

    fn cuCtxPopCurrent_v2(context: Out<usize>) {
        let below = PUSHED.with_borrow_mut(Vec::pop).ok_or(Error::InvalidContext)?;
        context.set(context_of(CURRENT.replace(below)));
    }

    /// A kernel uses no shared, constant or local memory, the sizes that `cudaFuncAttributes` starts with.
    fn cudaFuncGetAttributes(sizes: Out<[usize; 3]>) {
        sizes.set([0; 3]);
    }

    fn cudaGetFuncBySymbol(function: Out<usize>, symbol: usize) {
        function.set(symbol);
    }

    fn cudaGetDriverEntryPoint(name: Text, function: Out<usize>, _flags: u64, status: Out<c_int>) {
        function.set(entry_point(&name));
        status.set(0);
    }

    fn cudaGetDriverEntryPointByVersion(
        name: Text, function: Out<usize>, _version: c_int, _flags: u64, status: Out<c_int>
    ) {
        function.set(entry_point(&name));
        status.set(0);
    }

    /// Gives CUDA 13's form of a call, whatever version is asked for.
    fn cuGetProcAddress_v2(name: Text, function: Out<usize>, _version: c_int, _flags: u64, missing: Out<c_int>) {
        let found = redirect::driver_call(&name.get().to_string_lossy());
        function.set(found.unwrap_or(0));
        missing.set(found.is_none().into());
    }
}
