//! The work whose cost is counted. Both ends are in this thread, and the wire falls quiet between steps, so no
//! call is a poll that came too early.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};
use braid_host::{Buffer, Comm, Context, Request};

use super::callgrind::call;

pub const ROWS: [&str; 5] = ["message", "lone-message", "large-message", "idle-test", "idle-isend"];
pub const SIZE: usize = 4 << 10;
/// Large enough to be timed and scheduled, and not so large as to be split.
const LARGE: usize = 32 << 10;
pub const IN_FLIGHT: usize = 8;
/// Messages or idle calls in a count: enough to take in work that is done once in a while.
pub const REPEATS: usize = 1024;
const WARM_UP: usize = 64;

pub struct Bench<'a> {
    pub context: &'a Context,
    /// The sending device, and the receiving one.
    pub devices: [usize; 2],
    /// Waits until the wire is quiet.
    pub settle: &'a dyn Fn() -> Result<()>,
}

/// One end's progress through a batch of messages.
#[derive(Default)]
struct Batch {
    size: usize,
    posted: usize,
    in_flight: VecDeque<Request>,
    /// Calls that were refused, or found nothing done.
    in_vain: usize,
}

impl Batch {
    fn post(
        &mut self,
        counted: bool,
        mut post: impl FnMut(usize) -> braid_host::Result<Option<Request>>,
    ) -> Result<()> {
        while self.posted < self.size {
            let Some(request) = call(counted, || post(self.posted))? else {
                self.in_vain += 1;
                break;
            };
            self.in_flight.push_back(request);
            self.posted += 1;
        }
        Ok(())
    }

    fn test<End>(&mut self, counted: bool, comm: &mut Comm<End>) -> Result<()> {
        while let Some(request) = self.in_flight.front_mut() {
            if call(counted, || comm.test(request))?.is_none() {
                self.in_vain += 1;
                break;
            }
            self.in_flight.pop_front();
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.posted == self.size && self.in_flight.is_empty()
    }
}

impl Bench<'_> {
    /// Does one of [`ROWS`].
    pub fn run(&self, row: &str) -> Result<()> {
        match row {
            "message" => self.messages(IN_FLIGHT, SIZE, &mut || ()),
            "lone-message" => self.messages(1, SIZE, &mut || ()),
            "large-message" => self.messages(IN_FLIGHT, LARGE, &mut || ()),
            "idle-test" => self.idle_test(),
            "idle-isend" => self.idle_isend(),
            _ => bail!("there is no row {row}"),
        }
    }

    /// Sends messages of `len` bytes in batches of `size`. It calls `mark` before the counted ones, and after.
    pub fn messages(&self, size: usize, len: usize, mark: &mut dyn FnMut()) -> Result<()> {
        let (mut send, mut recv) = self.context.pair(self.devices[0], self.devices[1])?;
        let (source, target) = (Buffer::host(size * len)?, Buffer::host(size * len)?);
        let (from, to) = (send.register(&source)?, recv.register(&target)?);
        let (name, mut in_vain) = (self.context.net().name(), 0);
        for first in (0..WARM_UP + Self::repeats(size)).step_by(size) {
            let counted = first >= WARM_UP;
            if first == WARM_UP {
                mark();
            }
            source.fill(0, source.len(), first as u64);
            let [mut sends, mut receives] = [(); 2].map(|()| Batch { size, ..Batch::default() });
            // One pass is enough, unless the table leaves part of a step to a later call.
            while !(sends.is_done() && receives.is_done()) {
                ensure!(sends.in_vain + receives.in_vain < 1000, "{name} makes no progress");
                receives.post(counted, |index| recv.irecv(&[(to.slice(index * len, len), 0)]))?;
                (self.settle)()?;
                sends.post(counted, |index| send.isend(from.slice(index * len, len), 0))?;
                (self.settle)()?;
                // A table may hold sends back until one is tested, to ring one doorbell for them.
                sends.test(counted, &mut send)?;
                if !sends.is_done() {
                    (self.settle)()?;
                    sends.test(counted, &mut send)?;
                }
                receives.test(counted, &mut recv)?;
            }
            target.check(0, target.len(), first as u64)?;
            in_vain += if counted { sends.in_vain + receives.in_vain } else { 0 };
        }
        mark();
        if in_vain > 0 {
            println!("The messages of {name} include {in_vain} calls that had to be made again.");
        }
        Ok(())
    }

    /// How many messages are counted. Each batch waits for the wire several times.
    pub fn repeats(size: usize) -> usize {
        if size == 1 { REPEATS / 4 } else { REPEATS }
    }

    /// `test` on a receive that nothing is sent to.
    fn idle_test(&self) -> Result<()> {
        let (_send, mut recv) = self.context.pair(self.devices[0], self.devices[1])?;
        let region = recv.register(&Buffer::host(SIZE)?)?;
        let mut request = recv.post(&[(region.all(), 0)])?;
        self.idle(|| Ok(recv.test(&mut request)?.is_none()))
    }

    /// `isend` with no receive posted.
    fn idle_isend(&self) -> Result<()> {
        let (mut send, _recv) = self.context.pair(self.devices[0], self.devices[1])?;
        let region = send.register(&Buffer::host(SIZE)?)?;
        // A table may queue some sends before it refuses.
        while send.isend(region.all(), 0)?.is_some() {}
        self.idle(|| Ok(send.isend(region.all(), 0)?.is_none()))
    }

    fn idle(&self, mut is_idle: impl FnMut() -> braid_host::Result<bool>) -> Result<()> {
        for repeat in 0..WARM_UP + REPEATS {
            if repeat < WARM_UP {
                (self.settle)()?;
            }
            ensure!(call(repeat >= WARM_UP, &mut is_idle)?, "a call that should be idle was not");
        }
        Ok(())
    }
}
