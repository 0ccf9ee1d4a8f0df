//! The timed loops. Between the clock's two readings they only call the table and compare sizes.

use std::collections::VecDeque;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use braid_host::traffic::{self, Plan};
use braid_host::{Buffer, Comm, PATIENCE, RecvComm, Region, Request, SendComm};
use rustix::time::{ClockId, clock_gettime};

use super::subject::Subject;

/// NCCL keeps this many steps in flight on a connection.
const IN_FLIGHT: usize = 8;

/// What a sample repeats.
#[derive(Clone, Copy)]
pub enum Work {
    /// One message out, and one back.
    RoundTrips { size: usize },
    /// Messages one way, [`IN_FLIGHT`] at a time.
    Stream { size: usize },
}

/// What a sample took.
#[derive(Clone, Copy)]
pub struct Cost {
    pub time: Duration,
    /// Of the whole process, so with a table's own threads.
    pub cpu: Duration,
}

impl Work {
    pub fn size(self) -> usize {
        let (Self::RoundTrips { size } | Self::Stream { size }) = self;
        size
    }

    /// Checks every byte of some messages, warms up, and gives the repeats that take about `length`.
    pub fn calibrate(self, subject: &mut Subject, length: Duration) -> Result<usize> {
        traffic::exchange(&mut subject.out.0, &mut subject.out.1, &Plan::new(&[self.size()], 2 * IN_FLIGHT))?;
        let mut count = 2 * IN_FLIGHT;
        loop {
            // The faster of two, so that one stall does not leave every sample too short.
            let time = self.cost(subject, count)?.time.min(self.cost(subject, count)?.time);
            if time > length / 4 {
                let scaled = count as u128 * length.as_nanos() / time.as_nanos();
                return Ok(usize::try_from(scaled)?.max(2 * IN_FLIGHT));
            }
            count *= 2;
        }
    }

    /// What `count` repeats take. The last message in each buffer is checked afterwards.
    pub fn cost(self, subject: &mut Subject, count: usize) -> Result<Cost> {
        match self {
            Self::Stream { size } => time_stream(subject, size, count),
            Self::RoundTrips { size } => time_round_trips(subject, size, count),
        }
    }
}

fn time_stream(subject: &mut Subject, size: usize, count: usize) -> Result<Cost> {
    let (send, recv) = &mut subject.out;
    let len = size * IN_FLIGHT;
    let (source, target) = (patterned(len, 0)?, patterned(len, 1)?);
    let (from, to) = (send.register(&source)?, recv.register(&target)?);
    let cost = both(
        |pace| stream(send, &from, size, count, pace, |comm, data| comm.isend(data, 0)),
        |pace| stream(recv, &to, size, count, pace, |comm, data| comm.irecv(&[(data, 0)])),
    )?;
    target.check(0, len, 0)?;
    Ok(cost)
}

fn time_round_trips(subject: &mut Subject, size: usize, count: usize) -> Result<Cost> {
    let Subject { out, back, .. } = subject;
    let half = size.next_multiple_of(128);
    let buffers = [patterned(2 * half, 0)?, patterned(2 * half, 1)?];
    let mut near = Player::new(&mut out.0, &mut back.1, &buffers[0], size)?;
    let mut far = Player::new(&mut back.0, &mut out.1, &buffers[1], size)?;
    let cost = both(|pace| near.play(true, count, pace), |pace| far.play(false, count, pace))?;
    buffers[0].check(half, size, 1)?;
    buffers[1].check(half, size, 0)?;
    Ok(cost)
}

/// Writing the pattern also faults the pages in before the clock starts.
fn patterned(len: usize, seed: u64) -> Result<Buffer> {
    let buffer = Buffer::host(len)?;
    buffer.fill(0, len, seed);
    Ok(buffer)
}

/// Runs the two ends on a thread each, and gives the time from the first start to the last finish.
fn both(
    near: impl FnOnce(&Pace) -> Result<()> + Send,
    far: impl FnOnce(&Pace) -> Result<()> + Send,
) -> Result<Cost> {
    let pace = Pace { start: Barrier::new(2), failed: AtomicBool::new(false) };
    let cpu_before = cpu_time();
    let (near, far) = thread::scope(|scope| {
        let far = scope.spawn(|| pace.run(far));
        (pace.run(near), far.join().expect("the far end does not panic"))
    });
    match (near, far) {
        (Ok(near), Ok(far)) => {
            Ok(Cost { time: near.1.max(far.1) - near.0.min(far.0), cpu: cpu_time() - cpu_before })
        }
        (Err(near), Err(far)) => Err(if near.is::<OtherEndFailed>() { far } else { near }),
        (Err(error), _) | (_, Err(error)) => Err(error),
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

#[derive(Debug)]
struct OtherEndFailed;

impl std::fmt::Display for OtherEndFailed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the other end failed")
    }
}

/// What the two ends of a sample share.
struct Pace {
    start: Barrier,
    failed: AtomicBool,
}

impl Pace {
    fn run(&self, end: impl FnOnce(&Self) -> Result<()>) -> Result<(Instant, Instant)> {
        self.start.wait();
        let start = Instant::now();
        end(self).inspect_err(|_| self.failed.store(true, Ordering::Relaxed))?;
        Ok((start, Instant::now()))
    }

    /// Spins on `poll`, as NCCL's proxy does, and yields only when the other end may need this CPU.
    fn spin<T>(&self, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        const POLLS_PER_YIELD: usize = 64;
        let mut since = None;
        loop {
            for _ in 0..POLLS_PER_YIELD {
                if let Some(value) = poll()? {
                    return Ok(value);
                }
            }
            if self.failed.load(Ordering::Relaxed) {
                return Err(anyhow!(OtherEndFailed));
            }
            ensure!(
                since.get_or_insert_with(Instant::now).elapsed() < PATIENCE,
                "nothing moved for {PATIENCE:?}"
            );
            thread::yield_now();
        }
    }

    fn post(&self, mut call: impl FnMut() -> braid_host::Result<Option<Request>>) -> Result<Request> {
        self.spin(|| Ok(call()?))
    }

    fn finish<End>(&self, comm: &mut Comm<End>, mut request: Request, size: usize) -> Result<()> {
        self.spin(|| Ok(is_done(comm, &mut request, size)?.then_some(())))
    }
}

fn is_done<End>(comm: &mut Comm<End>, request: &mut Request, size: usize) -> Result<bool> {
    let Some(sizes) = comm.test(request)? else { return Ok(false) };
    ensure!(usize::try_from(sizes[0]) == Ok(size), "a message of {size} bytes was reported as {}", sizes[0]);
    Ok(true)
}

/// Posts while the window has room, and otherwise tests the oldest request.
fn stream<End>(
    comm: &mut Comm<End>,
    region: &Region,
    size: usize,
    count: usize,
    pace: &Pace,
    post: impl Fn(&mut Comm<End>, braid_host::Slice<'_>) -> braid_host::Result<Option<Request>>,
) -> Result<()> {
    let mut in_flight = VecDeque::with_capacity(IN_FLIGHT);
    let mut posted = 0;
    while posted < count || !in_flight.is_empty() {
        pace.spin(|| {
            if posted < count
                && in_flight.len() < IN_FLIGHT
                && let Some(request) = post(comm, region.slice(posted % IN_FLIGHT * size, size))?
            {
                in_flight.push_back(request);
                posted += 1;
                return Ok(Some(()));
            }
            let Some(oldest) = in_flight.front_mut() else { return Ok(None) };
            Ok(is_done(comm, oldest, size)?.then(|| in_flight.pop_front()).map(drop))
        })?;
    }
    Ok(())
}

/// One side of a round trip. It sends from the first half of its buffer and receives into the second.
struct Player<'a> {
    send: (&'a mut SendComm, Region),
    recv: (&'a mut RecvComm, Region),
    size: usize,
}

impl<'a> Player<'a> {
    fn new(send: &'a mut SendComm, recv: &'a mut RecvComm, buffer: &Buffer, size: usize) -> Result<Self> {
        let (from, to) = (send.register(buffer)?, recv.register(buffer)?);
        Ok(Self { send: (send, from), recv: (recv, to), size })
    }

    /// Like NCCL, it posts each receive before the peer needs it.
    fn play(&mut self, serves: bool, count: usize, pace: &Pace) -> Result<()> {
        let Self { send: (send, from), recv: (recv, to), size } = self;
        let half = to.buffer().len() / 2;
        let expect = |recv: &mut RecvComm| pace.post(|| recv.irecv(&[(to.slice(half, *size), 0)]));
        if !serves {
            let first = expect(recv)?;
            pace.finish(recv, first, *size)?;
        }
        for trip in 1..=count {
            let next = (serves || trip < count).then(|| expect(recv)).transpose()?;
            let sent = pace.post(|| send.isend(from.slice(0, *size), 0))?;
            pace.finish(send, sent, *size)?;
            next.map_or(Ok(()), |next| pace.finish(recv, next, *size))?;
        }
        Ok(())
    }
}
