//! A context that is driven by the table's data calls, as NCCL's proxy threads do.

use anyhow::Result;
use braid_host::one_sided::{Caller, Window};
use braid_host::rma::{self, Context, MR_STRICT_ORDER, ONE_CONTEXT, Request, Transfer};
use braid_host::sys::net::MAX_REQUESTS;
use braid_host::{Cuda, wait};

use super::ranks::{self, Driver, Member, Operation, SIGNALS};
use crate::check::memory::Block;
use crate::check::subject::Subject;

/// The context closes before its signals, as in NCCL.
pub struct Calls {
    context: Context,
    signals: Window,
    signal_memory: Block,
    in_flight: Vec<Request>,
    depth: usize,
}

impl Calls {
    pub fn new(member: &Member, device: Option<Cuda>) -> Result<Self> {
        let context = Context::new(&member.team, ONE_CONTEXT)?;
        let signal_memory = Block::new(SIGNALS * 8, device)?;
        let (buffer, kind) = signal_memory.registered();
        let signals = member.team.register_as(&buffer, kind, MR_STRICT_ORDER)?;
        let depth = MAX_REQUESTS * member.properties.max_recvs.clamp(1, 64);
        Ok(Self { context, signals, signal_memory, in_flight: Vec::new(), depth })
    }
}

fn bytes(window: &Window, Operation { from, to, len, .. }: Operation) -> Transfer {
    Transfer { from: window.at(from), to: window.at(to), len }
}

impl Driver for Calls {
    fn depth(&self) -> usize {
        self.depth
    }

    fn put(&mut self, window: &Window, put: Operation) -> Result<()> {
        self.in_flight.push(match put.signal {
            None => self.context.put(put.peer, bytes(window, put))?,
            Some(it) => {
                let signal =
                    rma::Signal { at: self.signals.at(it.index * 8), add: it.add, strong: it.strong };
                let payload = if put.len == 0 { Transfer::NOTHING } else { bytes(window, put) };
                self.context.put_signal(put.peer, payload, signal)?
            }
        });
        Ok(())
    }

    fn get(&mut self, window: &Window, get: Operation) -> Result<()> {
        self.in_flight.push(self.context.get(get.peer, bytes(window, get))?);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.in_flight.extend(self.context.flush(Some(&self.signals))?);
        Ok(())
    }

    fn poll(&mut self) -> Result<usize> {
        for mut request in std::mem::take(&mut self.in_flight) {
            if !self.context.test(&mut request)? {
                self.in_flight.push(request);
            }
        }
        self.context.progress()?;
        Ok(self.in_flight.len())
    }

    fn signal(&self, index: usize) -> Result<u64> {
        self.signal_memory.word(index)
    }

    fn has_failed(&self) -> Result<bool> {
        Ok(self.context.has_failed()?)
    }

    fn close(self: Box<Self>, _: bool) -> Result<()> {
        Ok(self.context.destroy().and(self.signals.deregister())?)
    }
}

pub fn test_alone(subject: &Subject) -> Result<()> {
    let (_plugin, members) = ranks::connect(subject, Caller::Gin, None)?;
    ranks::needs_proxy_type(subject, &members[0])?;
    let mut all = ranks::together(subject.cuda().ok(), &members, |member| Calls::new(member, None))?;
    let Calls { context, signals, signal_memory, .. } = &mut all[0];
    signal_memory.fill(0, 8, 1)?;
    let request = context.put(0, Transfer { from: signals.at(0), to: signals.at(8), len: 8 })?;
    context.wait(request)?;
    Ok(wait("the put's bytes", || context.progress().map(|()| signal_memory.check(8, 8, 1).ok()))?)
}
