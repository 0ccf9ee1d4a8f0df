//! Three ranks with a window each, and the operations between them.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use braid_host::one_sided::{Caller, Communicator, Plugin, Team, Window};
use braid_host::sys::gin::DEVICE_PROXY;
use braid_host::sys::net::{PTR_CUDA, PTR_DMABUF};
use braid_host::{Cuda, Properties, wait_for};

use super::calls::Calls;
use super::queues::Queues;
use crate::check::case::skip;
use crate::check::memory::Block;
use crate::check::subject::Subject;

pub const RANKS: usize = 3;
pub const SIGNALS: usize = 4;
/// Rank 0's. Each later rank's is a page longer.
pub const WINDOW_BYTES: usize = 4 << 20;

/// A put, or with no bytes a signal alone. Offsets are in the ranks' windows.
#[derive(Clone, Copy, Default)]
pub struct Operation {
    pub peer: usize,
    pub from: usize,
    pub to: usize,
    pub len: usize,
    pub signal: Option<Signal>,
}

#[derive(Clone, Copy)]
pub struct Signal {
    pub index: usize,
    /// `None` is an increment.
    pub add: Option<u64>,
    pub strong: bool,
}

/// One rank's context.
pub trait Driver: Send {
    /// How many operations may be in flight to one peer.
    fn depth(&self) -> usize;
    fn put(&mut self, window: &Window, put: Operation) -> Result<()>;
    fn get(&mut self, window: &Window, get: Operation) -> Result<()>;
    /// Asks that finished gets be made visible.
    fn flush(&mut self) -> Result<()>;
    /// Makes one pass, as NCCL's thread does, and gives the number of operations still in flight.
    fn poll(&mut self) -> Result<usize>;
    fn signal(&self, index: usize) -> Result<u64>;
    fn has_failed(&self) -> Result<bool>;
    /// Destroys the context, or leaves it for `closeColl`.
    fn close(self: Box<Self>, abandon: bool) -> Result<()>;
}

/// The fields close in this order.
pub struct Member {
    pub window: Window,
    pub team: Team,
    pub communicator: Communicator,
    pub memory: Block,
    pub properties: Properties,
}

/// Loads the table, and initialises it once.
pub fn open(subject: &Subject) -> Result<(Plugin, Communicator)> {
    let _ = subject.cuda();
    let (plugin, knows_release) = subject.one_sided()?;
    match plugin.init(1) {
        Ok(communicator) => Ok((plugin, communicator)),
        Err(error) if subject.has_queues() && !knows_release => Err(skip(format_args!(
            "it declined, perhaps because no NCCL is calling. Name the libnccl.so.2 of NVIDIA's wheel with --nccl. {error}"
        ))),
        Err(error) => Err(error.into()),
    }
}

/// Keeps the cause in the report, should the other ranks or the teardown then hang or crash.
fn note(error: &anyhow::Error) {
    eprintln!("{error:#}");
}

/// Makes a collective call, on a thread for each item.
pub fn together<I: Send, T: Send>(
    cuda: Option<Cuda>,
    items: impl IntoIterator<Item = I>,
    call: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let call = |item| {
        cuda.map_or(Ok(()), Cuda::bind).map_err(Into::into).and_then(|()| call(item)).inspect_err(note)
    };
    let call = &call;
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(move || call(item))).collect();
        threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a rank panicked"))?).collect()
    })
}

/// Forms the team, with windows on the host or on `device`.
pub fn connect(subject: &Subject, caller: Caller, device: Option<Cuda>) -> Result<(Plugin, Vec<Member>)> {
    let (plugin, first) = open(subject)?;
    let [near, far] = subject.devices(first.devices()?)?;
    if device.is_some() && first.properties(near)?.ptr_support & (PTR_CUDA | PTR_DMABUF) == PTR_DMABUF {
        return Err(skip("it takes device memory only as a dma-buf, which this command does not make"));
    }
    let mut first = Some(first);
    let listen = |rank| {
        let communicator = first.take().map_or_else(|| plugin.init(1), Ok)?;
        let index = if rank == 0 { near } else { far };
        let ((listener, handle), properties) = (communicator.listen(index)?, communicator.properties(index)?);
        Ok(((rank, communicator, listener, properties), handle))
    };
    let (listening, handles): (Vec<_>, Vec<_>) = (0..RANKS).map(listen).collect::<Result<_>>()?;
    let members = together(subject.cuda().ok(), listening, |(rank, communicator, listener, properties)| {
        let team = listener.connect(&handles, rank, caller)?;
        let memory = Block::new(WINDOW_BYTES + rank * 4096, device)?;
        let (buffer, kind) = memory.registered();
        Ok(Member { window: team.register_as(&buffer, kind, 0)?, team, communicator, memory, properties })
    })?;
    Ok((plugin, members))
}

/// Skips a GIN table of version 13 whose data calls NCCL never makes.
pub fn needs_proxy_type(subject: &Subject, member: &Member) -> Result<()> {
    if subject.is_gin() && !subject.has_queues() && member.properties.net_device_type != DEVICE_PROXY {
        return Err(skip("it is not of the PROXY type, so only a GPU can start its operations"));
    }
    Ok(())
}

/// The drivers close before the members.
pub struct Ranks {
    pub drivers: Vec<Box<dyn Driver>>,
    pub members: Vec<Member>,
    pub has_strong_signals: bool,
    /// It ends before the deadline of the case, so that a failure can say what never came.
    patience: Duration,
}

impl Ranks {
    pub fn new(subject: &Subject, device: Option<Cuda>) -> Result<Self> {
        let cuda = subject.has_queues().then(|| subject.cuda()).transpose()?;
        let (plugin, members) = connect(subject, Caller::Gin, device)?;
        needs_proxy_type(subject, &members[0])?;
        let drivers = together(subject.cuda().ok(), &members, |member| {
            Ok(match cuda {
                Some(cuda) => Box::new(Queues::new(member, cuda)?) as Box<dyn Driver>,
                None => Box::new(Calls::new(member, device)?),
            })
        })?;
        let has_strong_signals = cuda.is_none() || plugin.gin_properties()?.supports_strong_signals;
        Ok(Self { drivers, members, has_strong_signals, patience: subject.options.timeout / 2 })
    }

    pub fn memory(&self, rank: usize) -> &Block {
        &self.members[rank].memory
    }

    /// The caller keeps within [`Driver::depth`].
    pub fn put(&mut self, rank: usize, put: Operation) -> Result<()> {
        self.drivers[rank].put(&self.members[rank].window, put)
    }

    /// Drives every rank until `is_over`, which is asked after each rank's pass and is told what each has in flight.
    fn drive(
        &mut self,
        what: &'static str,
        mut is_over: impl FnMut(&Self, &[usize]) -> Result<bool>,
    ) -> Result<()> {
        let (mut in_flight, patience) = ([usize::MAX; RANKS], self.patience);
        let mut pass = || {
            for rank in 0..RANKS {
                in_flight[rank] = self.drivers[rank].poll().with_context(|| format!("on rank {rank}"))?;
                if is_over(self, &in_flight)? {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        let outcome =
            wait_for(what, patience, || Ok(pass().map(|is_over| is_over.then_some(())).transpose()));
        outcome.unwrap_or_else(|timeout| Err(timeout.into())).inspect_err(note)
    }

    /// Waits until every operation is done where it was started.
    pub fn finish(&mut self) -> Result<()> {
        self.drive("the operations", |_, in_flight| Ok(in_flight == [0; RANKS]))
    }

    /// Returns as soon as a signal has reached `total`.
    pub fn await_signal(&mut self, rank: usize, index: usize, total: u64) -> Result<()> {
        let mut seen = 0;
        let waited = self.drive("the signal", |ranks, _| {
            seen = ranks.drivers[rank].signal(index)?;
            Ok(seen >= total)
        });
        waited.with_context(|| format!("with rank {rank}'s signal at {seen} of {total}"))?;
        ensure!(seen == total, "rank {rank}'s signal is {seen}, not {total}");
        Ok(())
    }
}
