//! Streams, events, and the work that streams run.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::{Address, Array, Error, Out, Result};
use crate::stream::{self, EVENTS, STREAMS};
use crate::{kernel, record, redirect, rules, wait_until};

const WAIT_32: c_int = 1;
const WRITE_32: c_int = 2;
const FLUSH_REMOTE_WRITES: c_int = 3;
const WAIT_64: c_int = 4;
const WRITE_64: c_int = 5;
const BARRIER: c_int = 6;

/// `CUstreamBatchMemOpParams`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct MemoryOperation {
    kind: c_int,
    address: Address,
    value: u64,
    flags: c_uint,
    unread: [u64; 2],
}

/// The start of `CUlaunchConfig`.
#[repr(C)]
pub struct Launch {
    dimensions_and_shared_bytes: [c_uint; 7],
    stream: usize,
}

fn push_operation(stream: usize, kind: c_int, address: Address, value: u64, flags: c_uint) -> Result<()> {
    // SAFETY: the C caller vouched for an aligned word of the operation's width.
    let narrow = move || unsafe { AtomicU32::from_ptr(address.host()) };
    // SAFETY: as above.
    let wide = move || unsafe { AtomicU64::from_ptr(address.host()) };
    let stream = stream::of(stream)?;
    match kind {
        WAIT_32 => stream.push(move || {
            wait_until(|| satisfies(narrow().load(Ordering::Acquire).into(), value, 32, flags));
        }),
        WAIT_64 => {
            stream.push(move || wait_until(|| satisfies(wide().load(Ordering::Acquire), value, 64, flags)))
        }
        WRITE_32 => stream.push(move || narrow().store(value as u32, Ordering::Release)),
        WRITE_64 => stream.push(move || wide().store(value, Ordering::Release)),
        FLUSH_REMOTE_WRITES | BARRIER => {}
        _ => return Err(Error::InvalidValue),
    }
    Ok(())
}

/// CUDA's four wait conditions, on the low `bits` of two words.
fn satisfies(seen: u64, value: u64, bits: u32, flags: c_uint) -> bool {
    const AT_LEAST: c_uint = 0;
    const EQUAL: c_uint = 1;
    const AND: c_uint = 2;
    let top = |word: u64| (word << (64 - bits)) as i64;
    match flags & 3 {
        AT_LEAST => top(seen.wrapping_sub(value)) >= 0,
        EQUAL => top(seen) == top(value),
        AND => top(seen & value) != 0,
        _ => top(!(seen | value)) != 0,
    }
}

/// Copies the argument block that `extra`, a list of keys and values, points to.
fn kernel_arguments(extra: &Array<usize>) -> Option<Vec<u8>> {
    const BLOCK: usize = 1;
    const BLOCK_BYTES: usize = 2;
    if extra.0.is_null() {
        return None;
    }
    let value_of = |key| {
        let mut places = (0..).step_by(2).take_while(|&place| extra.get(place) != 0);
        places.find(|&place| extra.get(place) == key).map(|place| extra.get(place + 1))
    };
    let (block, bytes) = (value_of(BLOCK)? as *const u8, value_of(BLOCK_BYTES)? as *const usize);
    // SAFETY: the C caller vouched for the block and its length.
    Some(unsafe { std::slice::from_raw_parts(block, *bytes) }.to_vec())
}

calls! {
    fn cudaStreamCreateWithFlags | cuStreamCreate | cuStreamCreateWithPriority(stream: Out<usize>, flags: c_uint) {
        const NON_BLOCKING: c_uint = 1;
        if flags & NON_BLOCKING == 0 {
            rules::note_device_sync("a stream without CU_STREAM_NON_BLOCKING waits for the default stream")?;
        }
        stream.set(STREAMS.add(Arc::default()));
    }

    fn cudaStreamDestroy | cuStreamDestroy_v2(stream: usize) {
        STREAMS.remove(stream)?;
    }

    fn cudaStreamSynchronize | cuStreamSynchronize(stream: usize) {
        stream::of(stream)?.pending().wait();
    }

    fn cudaStreamQuery | cuStreamQuery(stream: usize) {
        stream::of(stream)?.pending().query()?;
    }

    fn cudaDeviceSynchronize | cuCtxSynchronize() {
        stream::synchronize_all()?;
    }

    fn cudaStreamGetId(stream: usize, id: Out<usize>) {
        id.set(stream.max(2));
    }

    fn cuCtxGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) {
        least.set(0);
        greatest.set(0);
    }

    fn cudaStreamIsCapturing | cudaStreamGetCaptureInfo(_stream: usize, capturing: Out<c_int>) {
        capturing.set(0);
    }

    fn cudaThreadExchangeStreamCaptureMode | cuThreadExchangeStreamCaptureMode(mode: &mut c_int) {
        rules::require_valid((0..=2).contains(mode), "there is no such mode")?;
        *mode = rules::CAPTURE_MODE.replace(*mode);
    }

    fn cudaEventCreate | cudaEventCreateWithFlags | cuEventCreate(event: Out<usize>) {
        event.set(EVENTS.add(Arc::default()));
    }

    fn cudaEventDestroy | cuEventDestroy_v2(event: usize) {
        EVENTS.remove(event)?;
    }

    fn cudaEventRecord | cuEventRecord(event: usize, stream: usize) {
        EVENTS.get(event)?.record(stream::of(stream)?.pending());
    }

    fn cudaEventQuery | cuEventQuery(event: usize) {
        EVENTS.get(event)?.pending().query()?;
    }

    fn cudaEventSynchronize | cuEventSynchronize(event: usize) {
        EVENTS.get(event)?.pending().wait();
    }

    fn cudaStreamWaitEvent | cuStreamWaitEvent(stream: usize, event: usize) {
        let point = EVENTS.get(event)?.pending();
        if point.query().is_err() {
            stream::of(stream)?.push(move || point.wait());
        }
    }

    fn cuStreamWaitValue32_v2(stream: usize, address: Address, value: u32, flags: c_uint) {
        push_operation(stream, WAIT_32, address, value.into(), flags)?;
    }

    fn cuStreamWaitValue64_v2(stream: usize, address: Address, value: u64, flags: c_uint) {
        push_operation(stream, WAIT_64, address, value, flags)?;
    }

    fn cuStreamWriteValue32_v2(stream: usize, address: Address, value: u32, flags: c_uint) {
        push_operation(stream, WRITE_32, address, value.into(), flags)?;
    }

    fn cuStreamWriteValue64_v2(stream: usize, address: Address, value: u64, flags: c_uint) {
        push_operation(stream, WRITE_64, address, value, flags)?;
    }

    fn cuStreamBatchMemOp_v2(stream: usize, count: c_uint, operations: Array<MemoryOperation>) {
        for index in 0..count as usize {
            let MemoryOperation { kind, address, value, flags, .. } = operations.get(index);
            push_operation(stream, kind, address, value, flags)?;
        }
    }

    fn cudaLaunchHostFunc | cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), argument: usize) {
        stream::of(stream)?.push(move || function(argument));
    }

    fn cuLaunchKernelEx(launch: &Launch, function: usize, _parameters: usize, extra: Array<usize>) {
        let arguments = kernel_arguments(&extra).ok_or(Error::NotSupported)?;
        let name = redirect::KERNELS.lock().get(&function).cloned().ok_or(Error::NotFound)?;
        record(format!("kernel:{name}"));
        stream::of(launch.stream)?.push(move || {
            // SAFETY: NCCL keeps what its arguments point to until the kernel ends.
            unsafe { kernel::run(&name, &arguments) }
        });
    }
}
