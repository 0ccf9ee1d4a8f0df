//! Reaches device memory from a worker thread, when a link's own strands cannot.
//!
//! A loopback queue pair on any working NIC comes first. A CUDA copy is the last resort: the application may be
//! in a call that waits for a kernel that waits for us, and ours would then wait for ever.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use braid_ffi::cuda::{Copier, Stretch};
use braid_ffi::verbs::{Operation, Remote};

use super::About;
use super::registry::{Entry, Registry};
use crate::rdma::Loopback;

const BOUNCE_BYTES: u32 = 256 << 10;
/// A loopback that takes longer than this is broken.
pub(super) const LOOPBACK_LIMIT: Duration = Duration::from_millis(500);
/// While CUDA does the copying, NICs are tried again this often.
const NIC_RETRY: Duration = Duration::from_secs(5);

pub(super) struct Trip {
    pub region: u32,
    pub address: u64,
    pub cargo: Cargo,
}

pub(super) enum Cargo {
    Fetch(u32),
    /// The bytes are visible to the GPU when the trip is over.
    Deliver(Vec<u8>),
}

/// The address, the cargo, and a hold on the caller that is gone once it has stopped waiting.
type CudaOrder = (u64, Cargo, Weak<()>);
type CudaReply = Result<Vec<u8>, String>;

#[derive(Default)]
pub(super) struct Ferry {
    loopback: Option<(usize, Box<Loopback>)>,
    no_nic_since: Option<Instant>,
    cuda: Option<(Sender<CudaOrder>, Receiver<CudaReply>)>,
}

impl Registry {
    /// Makes a trip, by the `preferred` port if it can, and gives what was fetched.
    pub fn ferry(&mut self, trip: Trip, preferred: Option<usize>, about: &About) -> Result<Vec<u8>, String> {
        let mut ferry = std::mem::take(&mut self.ferry);
        let len = match &trip.cargo {
            Cargo::Fetch(len) => *len as usize,
            Cargo::Deliver(bytes) => bytes.len(),
        };
        let outcome = match self.entry(trip.region).filter(|entry| entry.is_device_memory(trip.address, len))
        {
            Some(entry) => ferry.cross(entry, trip, preferred, about),
            None => Err("a buffer lies outside its registration".into()),
        };
        self.ferry = ferry;
        outcome
    }

    /// Pushes home what a port wrote to the GPU, if it can. Otherwise the next flush by any port must do.
    pub fn flush_through(&mut self, port: usize, about: &About) {
        let mut ferry = std::mem::take(&mut self.ferry);
        if let Some((entry, address)) = self.any_device_memory()
            && let Err(why) =
                ferry.by_nic(port, entry, &Trip { region: 0, address, cargo: Cargo::Fetch(1) }, about)
        {
            log::debug!("{} cannot flush device memory: {why}", about.ports()[port]);
        }
        self.ferry = ferry;
    }
}

impl Ferry {
    fn cross(&mut self, entry: &mut Entry, trip: Trip, preferred: Option<usize>, about: &About) -> CudaReply {
        if self.no_nic_since.is_none_or(|since| since.elapsed() >= NIC_RETRY) {
            let mut ports: Vec<_> = (0..about.ports().len()).collect();
            let last_used = self.loopback.as_ref().map(|(port, _)| *port);
            let is_member = |port| about.plan.members(about.end).any(|member| member == port);
            ports.sort_by_key(|&port| (Some(port) != preferred, Some(port) != last_used, !is_member(port)));
            for port in ports {
                match self.by_nic(port, entry, &trip, about) {
                    Ok(bytes) => return Ok(bytes),
                    Err(why) => log::debug!("{} cannot reach device memory: {why}", about.ports()[port]),
                }
            }
            self.no_nic_since = Some(Instant::now());
        }
        self.by_cuda(trip, about)
    }

    fn by_nic(&mut self, port: usize, entry: &mut Entry, trip: &Trip, about: &About) -> CudaReply {
        let mut loopback = match self.loopback.take() {
            Some((on, loopback)) if on == port && !loopback.is_stale() => loopback,
            _ => Loopback::new(
                &about.ports()[port],
                BOUNCE_BYTES as usize,
                about.class(),
                &about.shared.settings,
            )?,
        };
        let key = entry.on(port, about)?.region.remote_key;
        let at =
            |index: usize| Remote { address: trip.address + index as u64 * u64::from(BOUNCE_BYTES), key };
        let mut fetched = Vec::new();
        match &trip.cargo {
            Cargo::Fetch(len) => {
                fetched.resize(*len as usize, 0);
                for (index, part) in fetched.chunks_mut(BOUNCE_BYTES as usize).enumerate() {
                    run(&mut loopback, Operation::Read(at(index)), part.len())?;
                    loopback.bounce.read(0, part);
                }
            }
            Cargo::Deliver(bytes) => {
                for (index, part) in bytes.chunks(BOUNCE_BYTES as usize).enumerate() {
                    loopback.bounce.write(0, part);
                    run(&mut loopback, Operation::Write(at(index)), part.len())?;
                }
                run(&mut loopback, Operation::Read(at(0)), 1)?;
            }
        }
        (self.loopback, self.no_nic_since) = (Some((port, loopback)), None);
        Ok(fetched)
    }

    fn by_cuda(&mut self, trip: Trip, about: &About) -> CudaReply {
        let (orders, replies) = match self.cuda.take() {
            Some(thread) => thread,
            None => {
                about.shared.path_lines.warn(|| {
                    format!(
                        "{}: no NIC can reach GPU memory, so CUDA copies do. They are slow, and can stall behind an \
                         application's cudaFree",
                        about.ends
                    )
                });
                let ((orders, their_orders), (their_replies, replies)) = (channel(), channel());
                let thread = std::thread::Builder::new().name("braid-copier".into());
                thread
                    .spawn(move || copy_all(&their_orders, &their_replies))
                    .map_err(|error| error.to_string())?;
                (orders, replies)
            }
        };
        let limit = about.shared.settings.give_up;
        let (waiting, started) = (Arc::new(()), Instant::now());
        let _ = orders.send((trip.address, trip.cargo, Arc::downgrade(&waiting)));
        let reply = loop {
            match replies.recv_timeout(Duration::from_millis(20)) {
                Ok(reply) => break reply,
                Err(RecvTimeoutError::Timeout)
                    if started.elapsed() < limit && !about.abandoned.load(Ordering::Relaxed) => {}
                Err(_) => return Err(format!("a CUDA copy did not end within {limit:?} (BRAID_GIVE_UP_MS)")),
            }
        };
        self.cuda = Some((orders, replies));
        reply.map_err(|why| format!("no NIC can reach GPU memory, and {why}"))
    }
}

fn run(loopback: &mut Loopback, operation: Operation, len: usize) -> Result<(), String> {
    let (position, started) =
        (loopback.post(operation, len.try_into().unwrap_or(BOUNCE_BYTES))?, Instant::now());
    loop {
        let overdue = started.elapsed() >= LOOPBACK_LIMIT;
        if loopback.poll()? >= position {
            return Ok(());
        }
        if overdue {
            return Err("its loopback is silent".into());
        }
        std::thread::yield_now();
    }
}

/// The copier thread. Nobody joins it, since it may be stuck in the driver.
fn copy_all(orders: &Receiver<CudaOrder>, replies: &Sender<CudaReply>) {
    let mut copier = None;
    for (address, cargo, waiting) in orders {
        let mut copy = || {
            let copier = match &mut copier {
                Some(copier) => copier,
                none => none.insert(Copier::for_address(address)?),
            };
            match &cargo {
                Cargo::Fetch(len) => {
                    let mut bytes = vec![0; *len as usize];
                    let copy = Stretch {
                        from: address,
                        to: bytes.as_mut_ptr().expose_provenance() as u64,
                        len: bytes.len(),
                    };
                    // SAFETY: the trip lies in device memory, and the bytes are ours.
                    unsafe { copier.copy_in_turn(&[copy]) }.map(|()| bytes)
                }
                Cargo::Deliver(bytes) => {
                    // A copy keeps no order, and a kernel may be polling LL128's flags. They come second.
                    let mut unflagged = bytes.clone();
                    unflagged.chunks_exact_mut(128).for_each(|line| line[120..].fill(0));
                    // Once the caller has given up, NCCL may free the buffer.
                    for bytes in [&unflagged, bytes].into_iter().take_while(|_| waiting.strong_count() > 0) {
                        // SAFETY: the trip lies in a region that NCCL registered as device memory.
                        unsafe {
                            copier.copy_in_turn(&[Stretch {
                                from: bytes.as_ptr().expose_provenance() as u64,
                                to: address,
                                len: bytes.len(),
                            }])
                        }?;
                    }
                    Ok(Vec::new())
                }
            }
        };
        if replies.send(copy().map_err(|error| error.to_string())).is_err() {
            return;
        }
    }
}
