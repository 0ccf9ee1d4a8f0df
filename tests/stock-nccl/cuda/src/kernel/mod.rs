//! The GPU's side of NCCL's proxy protocol, played by CPU threads: send, receive and the ring all-reduce
//! of floats, in the Simple protocol. Anything else ends the process with a message.

use std::sync::atomic::Ordering;
use std::time::SystemTime;

use object::{Object, Pointer, size_of};

mod all_reduce;
mod object;
mod pipe;
mod send_recv;

const WORK_P2P: usize = 0;
const WORK_COLLECTIVE: usize = 1;

/// Plays one launch, with a thread for each channel.
///
/// `arguments` must be those that NCCL launched the kernel `name` with.
pub unsafe fn run(name: &str, arguments: &[u8]) {
    assert!(!name.contains("Symk"), "the symmetric kernel {name} is not played");
    // SAFETY: they are a kernel's, and every thread that uses them ends in this function.
    let arguments = unsafe { Pointer::to_arguments(arguments) }.object("ncclDevKernelArgs", 0);
    let comm = arguments.pointer("comm").object("ncclKernelComm", 0);
    std::thread::scope(|scope| {
        for (first_batch, id) in set_bits(arguments.get("channelMask")).enumerate() {
            let state = comm.pointer("channels").object("ncclDevChannel", id);
            scope.spawn(move || Channel { comm, state, id }.run(name, arguments, first_batch));
        }
    });
}

fn set_bits(mask: usize) -> impl Iterator<Item = usize> {
    (0..64).filter(move |bit| mask >> bit & 1 == 1)
}

/// What one thread block works on.
#[derive(Clone, Copy)]
struct Channel {
    comm: Object,
    state: Object,
    id: usize,
}

impl Channel {
    /// Walks the channel's chain of batches, which follow the arguments.
    fn run(self, kernel: &str, arguments: Object, mut index: usize) {
        let batches = arguments.start.plus(size_of("ncclDevKernelArgs"));
        let mut works = Vec::new();
        loop {
            let batch = batches.object("ncclDevWorkBatch", index);
            works.extend(works_of(batch, arguments));
            if !batch.is_set("nextExtends") {
                self.play(kernel, batch.get("workType"), &std::mem::take(&mut works));
            }
            match batch.get("nextJump") {
                0 => return,
                jump => index += jump,
            }
        }
    }

    fn play(self, kernel: &str, work_type: usize, works: &[Object]) {
        let start = now();
        self.stamp("workStarted", works, &[start]);
        if work_type == WORK_P2P {
            send_recv::play(self, works);
        } else {
            // The name tells neither the operator nor the protocol, so a sum in Simple is assumed.
            let played = kernel.contains("_AllReduce_") && kernel.contains("_f32_RING");
            assert!(played, "the kernel {kernel} is not played");
            works.iter().for_each(|&work| all_reduce::play(self, work));
        }
        let stop = now();
        // From 2.31, the bounds of three phases. Only the middle one is played.
        if self.comm.has("workPhases") {
            self.stamp("workPhases", works, &[start, start, stop, stop]);
        }
        self.stamp("workCompleted", works, &[stop]);
        self.state.at("workCounter").word().fetch_add(works.len() as u64, Ordering::Relaxed);
    }

    /// Feeds the profiler's kernel events, through a ring of counters and times.
    fn stamp(self, ring: &str, works: &[Object], times: &[u64]) {
        let entries = size_of("ncclDevProfiler") / 16;
        for (counter, work) in (self.state.get("workCounter") + 1..).zip(works) {
            if work.is_set("profilerEnabled") {
                let index = self.id * entries + counter % entries;
                let entry = self.comm.pointer(ring).plus(index * 8 * (1 + times.len()));
                for (place, &time) in (1..).zip(times) {
                    entry.plus(8 * place).word().store(time, Ordering::Relaxed);
                }
                entry.word().store(counter as u64, Ordering::Release);
            }
        }
    }
}

/// The GPU's clock.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

fn works_of(batch: Object, arguments: Object) -> impl Iterator<Item = Object> {
    const IN_ARGUMENTS: usize = 0;
    let name = match batch.get("workType") {
        WORK_P2P => "ncclDevWorkP2p",
        WORK_COLLECTIVE => "ncclDevWorkColl",
        other => panic!("work of type {other} is not played"),
    };
    set_bits(batch.get("offsetBitset")).map(move |index| {
        let offset = batch.get("offsetBase") + index * size_of(name);
        let start = match arguments.get("workStorageType") {
            IN_ARGUMENTS => arguments.start.plus(offset),
            _ => arguments.pointer("workBuf").plus(offset & arguments.get("workMask")),
        };
        start.object(name, 0)
    })
}
