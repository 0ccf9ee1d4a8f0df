//! Batched copies. A plugin's run late and out of order, which is all that the driver promises.

use std::ffi::c_int;
use std::ops::Range;

use super::copies::{Transfer, await_turn, copy_in_stream};
use super::{Address, Array, Out, Result};
use crate::rules::require_valid;
use crate::{counts, gpus, stream};

const IN_STREAM_ORDER: c_int = 1;
const DURING_CALL: c_int = 2;
const ANY_ORDER: c_int = 3;

/// The drivers that first had each form.
const WITH_FAIL_INDEX: c_int = 12080;
const WITHOUT_FAIL_INDEX: c_int = 13000;

/// `CUmemcpyAttributes`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Attributes {
    source_order: c_int,
    location_hints: [c_int; 4],
    flags: u32,
}

/// The form of `cuMemcpyBatchAsync` that CUDA `version` has.
pub fn form_of(version: c_int) -> Option<usize> {
    match version {
        ..WITH_FAIL_INDEX => None,
        WITH_FAIL_INDEX..WITHOUT_FAIL_INDEX => Some(cuMemcpyBatchAsync_v12080 as *const () as usize),
        _ => Some(cuMemcpyBatchAsync_v13000 as *const () as usize),
    }
}

/// Exports an indirect function, which the loader resolves at `dlsym`. So it is null on a driver that is too old.
macro_rules! export_since {
    ($name:ident, $version:expr) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name() {
            extern "C" fn resolve() -> usize {
                form_of($version).filter(|_| gpus::driver_version() >= $version).unwrap_or(0)
            }
            std::arch::naked_asm!(concat!(".type ", stringify!($name), ", @gnu_indirect_function"), "jmp {}", sym resolve)
        }
    };
}

export_since!(cuMemcpyBatchAsync, WITH_FAIL_INDEX);
export_since!(cuMemcpyBatchAsync_v2, WITHOUT_FAIL_INDEX);

/// The source access order of each of `count` copies.
fn source_orders(attributes: &[Attributes], starts: &[usize], count: usize) -> Result<Vec<c_int>> {
    let ascending = starts.first() == Some(&0) && starts.is_sorted_by(|a, b| a < b);
    require_valid(
        ascending && starts.last() < Some(&count),
        "attrsIdxs must rise from 0, and stay below count",
    )?;
    let valid = |it: &Attributes| (IN_STREAM_ORDER..=ANY_ORDER).contains(&it.source_order) && it.flags <= 1;
    require_valid(
        attributes.iter().all(valid),
        "an attribute has no valid srcAccessOrder, or unknown flags",
    )?;
    Ok((0..count)
        .map(|copy| attributes[starts.partition_point(|&start| start <= copy) - 1].source_order)
        .collect())
}

/// Whether no copy writes what another reads or writes.
fn independent(copies: &[Transfer]) -> bool {
    let copies = || copies.iter().filter(|copy| copy.bytes > 0);
    let mut written: Vec<Range<usize>> = copies().map(|copy| copy.to.0..copy.to.0 + copy.bytes).collect();
    written.sort_by_key(|range| range.start);
    let is_written = |copy: &Transfer| {
        let first_after = written.partition_point(|range| range.end <= copy.from.0);
        written.get(first_after).is_some_and(|range| range.start < copy.from.0 + copy.bytes)
    };
    written.is_sorted_by(|a, b| a.end <= b.start) && !copies().any(is_written)
}

fn gather(to: &Array<Address>, from: &Array<Address>, bytes: &Array<usize>, count: usize) -> Vec<Transfer> {
    (0..count)
        .map(|index| Transfer { to: to.get(index), from: from.get(index), bytes: bytes.get(index) })
        .collect()
}

fn enqueue(copies: &[Transfer], orders: &[c_int], stream: usize, failed: &Out<usize>) -> Result<()> {
    require_valid(stream > 1, "a batch cannot use the legacy stream")?;
    let stream = stream::of(stream)?;
    for (index, copy) in copies.iter().enumerate() {
        copy.check().inspect_err(|_| failed.set(index))?;
    }
    require_valid(independent(copies), "copies of one batch overlap, so their result is undefined")?;
    counts::add("batches", 1);
    counts::add("batched_copies", copies.len());
    counts::add("copied_bytes", copies.iter().map(|copy| copy.bytes).sum());
    let tasks: Vec<_> =
        copies.iter().zip(orders).map(|(copy, &order)| copy.task(order == DURING_CALL)).collect();
    stream.push(move || {
        let count = tasks.len();
        for (done, task) in tasks.into_iter().rev().enumerate() {
            // The second pause lets the world see the last copy without the first.
            if done == 0 || done == count - 1 {
                await_turn();
            }
            task();
        }
    });
    Ok(())
}

calls! {
    fn cudaMemcpyBatchAsync(
        to: Array<Address>, from: Array<Address>, bytes: Array<usize>, count: usize,
        _attributes: usize, _starts: usize, _attribute_count: usize, stream: usize
    ) {
        gather(&to, &from, &bytes, count).into_iter().try_for_each(|copy| copy_in_stream(copy, stream))?;
    }

    fn cuMemcpyBatchAsync_v12080(
        to: Array<Address>, from: Array<Address>, bytes: Array<usize>, count: usize,
        attributes: Array<Attributes>, starts: Array<usize>, attribute_count: usize, failed: Out<usize>, stream: usize
    ) {
        require_valid(!stream::STREAMS.holds(failed.0 as usize), "this form takes failIdx before the stream")?;
        failed.set(usize::MAX);
        let orders = source_orders(&attributes.first(attribute_count), &starts.first(attribute_count), count)?;
        enqueue(&gather(&to, &from, &bytes, count), &orders, stream, &failed)?;
    }

    fn cuMemcpyBatchAsync_v13000(
        to: Array<Address>, from: Array<Address>, bytes: Array<usize>, count: usize,
        attributes: Array<Attributes>, starts: Array<usize>, attribute_count: usize, stream: usize
    ) {
        let orders = source_orders(&attributes.first(attribute_count), &starts.first(attribute_count), count)?;
        enqueue(&gather(&to, &from, &bytes, count), &orders, stream, &Out(std::ptr::null_mut()))?;
    }
}
