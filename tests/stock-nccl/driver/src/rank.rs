//! One rank's process.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::Plan;
use crate::library::{self, Handle};
use crate::rendezvous::Rendezvous;
use crate::steps::Window;

pub struct Rank {
    pub index: c_int,
    pub ranks: c_int,
    pub stream: Handle,
    pub rendezvous: Rendezvous,
    /// The live communicators. Steps use the newest.
    pub comms: Vec<Handle>,
    /// The source and the destination of puts.
    pub windows: Option<[Window; 2]>,
    round: u32,
}

impl Rank {
    pub fn comm(&self) -> Result<Handle> {
        self.comms.last().copied().context("there is no communicator: `init` comes first")
    }

    pub fn next(&self) -> c_int {
        (self.index + 1) % self.ranks
    }

    pub fn previous(&self) -> c_int {
        (self.index + self.ranks - 1) % self.ranks
    }

    /// A number that all ranks agree on and never use again, so that stale data cannot pass for new.
    pub fn next_round(&mut self) -> u32 {
        self.round += 1;
        self.round
    }

    pub fn synchronize(&self) -> Result<()> {
        library::cudaStreamSynchronize(self.stream)?;
        let error = self.await_error(Duration::ZERO)?;
        ensure!(error == 0, "the communicator has error {error}");
        Ok(())
    }

    /// The communicator's asynchronous error, or 0 if none comes within `patience`.
    pub fn await_error(&self, patience: Duration) -> Result<c_int> {
        let (start, mut error) = (Instant::now(), 0);
        loop {
            library::ncclCommGetAsyncError(self.comm()?, &mut error)?;
            if error != 0 || start.elapsed() >= patience {
                return Ok(error);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

pub fn run(plan: &Plan, index: usize) -> Result<()> {
    const NON_BLOCKING: c_int = 1;
    library::load(&plan.libnccl)?;
    library::cudaSetDevice((index % plan.ranks_per_node).try_into()?)?;
    let mut rank = Rank {
        index: index.try_into()?,
        ranks: plan.ranks().try_into()?,
        stream: Handle::default(),
        rendezvous: Rendezvous::join(plan.ranks())?,
        comms: Vec::new(),
        windows: None,
        round: 0,
    };
    library::cudaStreamCreateWithFlags(&mut rank.stream, NON_BLOCKING)?;
    for &(name, step) in &plan.steps {
        println!("== {name}");
        let start = Instant::now();
        step(&mut rank).context(name)?;
        println!("== {name} ok in {:.3} s", start.elapsed().as_secs_f64());
        rank.rendezvous.barrier();
    }
    library::report()
}
