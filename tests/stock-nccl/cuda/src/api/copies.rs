//! Copying and filling memory.

use std::ffi::c_int;

use super::{Address, Array, Result};
use crate::memory::is_pageable;
use crate::stream;

fn copy(to: Address, from: Address, bytes: usize) {
    if bytes > 0 {
        // SAFETY: the C caller vouched for both ranges.
        unsafe { std::ptr::copy(from.host::<u8>(), to.host(), bytes) }
    }
}

fn fill(to: Address, value: c_int, bytes: usize) {
    if bytes > 0 {
        // SAFETY: the C caller vouched for the range.
        unsafe { to.host::<u8>().write_bytes(value as u8, bytes) }
    }
}

/// As in CUDA, pageable memory is finished with when the call returns.
fn copy_in_stream(to: Address, from: Address, bytes: usize, stream: usize) -> Result<()> {
    let stream = stream::of(stream)?;
    if is_pageable(from.0) {
        let mut staged = vec![0_u8; bytes];
        copy(Address(staged.as_mut_ptr() as usize), from, bytes);
        stream.push(move || copy(to, Address(staged.as_ptr() as usize), bytes));
    } else {
        stream.push(move || copy(to, from, bytes));
    }
    if is_pageable(to.0) {
        stream.pending().wait();
    }
    Ok(())
}

calls! {
    fn cudaMemcpy | cuMemcpy(to: Address, from: Address, bytes: usize) {
        stream::of(0)?.pending().wait();
        copy(to, from, bytes);
    }

    fn cudaMemset | cuMemsetD8_v2(to: Address, value: c_int, bytes: usize) {
        stream::of(0)?.pending().wait();
        fill(to, value, bytes);
    }

    fn cudaMemsetAsync | cuMemsetD8Async(to: Address, value: c_int, bytes: usize, stream: usize) {
        stream::of(stream)?.push(move || fill(to, value, bytes));
    }

    fn cudaMemcpyAsync(to: Address, from: Address, bytes: usize, _kind: c_int, stream: usize) {
        copy_in_stream(to, from, bytes, stream)?;
    }

    fn cuMemcpyAsync | cuMemcpyDtoDAsync_v2 | cuMemcpyHtoDAsync_v2 | cuMemcpyDtoHAsync_v2(
        to: Address, from: Address, bytes: usize, stream: usize
    ) {
        copy_in_stream(to, from, bytes, stream)?;
    }

    fn cudaMemcpyBatchAsync | cuMemcpyBatchAsync_v2(
        to: Array<Address>, from: Array<Address>, bytes: Array<usize>, count: usize,
        _attributes: usize, _attribute_starts: usize, _attribute_count: usize, stream: usize
    ) {
        for index in 0..count {
            copy_in_stream(to.get(index), from.get(index), bytes.get(index), stream)?;
        }
    }
}
