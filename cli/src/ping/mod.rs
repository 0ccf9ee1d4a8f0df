//! `braid ping`: every pair of NICs between two hosts.
//!
//! This process only directs. Each host runs an agent with Braid's net plugin, which takes its orders on standard
//! input, so nothing listens but the plugin itself.

mod agent;
mod host;
mod matrix;
mod orders;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use braid_host::Handle;
use clap::value_parser;

use crate::text::{self, Progress};
use host::Host;
use matrix::{Matrix, Pair};
use orders::{Order, Outcome, Volleys};

/// The size of NCCL's usual step.
const MESSAGE: usize = 512 << 10;
const FIRST_BURST: usize = 8;
const ROUND_TRIPS: usize = 101;

/// Test every pair of NICs between two hosts
///
/// Each pair is connected both ways with Braid's net plugin, as in a job. Then some data is checked byte by byte,
/// and latency and bandwidth are timed in host memory, one pair at a time. No GPU is needed.
///
/// Braid is started on each named host with ssh, or with --via. Your NCCL_ and BRAID_ variables go along, and apply
/// where that host does not set them. The exit status is 0 only if every pair that was tested works.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  From this host to another, and between two others:
    braid ping node2
    braid ping node1 node2

  In a Slurm allocation, and between two pods:
    braid ping node1 node2 --via 'srun --overlap --unbuffered -N1 -n1 -w {}'
    braid ping pod-0 pod-1 --via 'kubectl exec -i {} --' --braid /opt/braid/bin/braid")]
pub struct Options {
    /// The two hosts, or only the far one. The first sends
    #[arg(value_name = "HOST", num_args = 1..=2, required_unless_present = "agent", value_hint = clap::ValueHint::Hostname)]
    hosts: Vec<String>,

    /// Runs a command on a host and passes its standard input on. The host replaces {}, or else comes last
    #[arg(long, value_name = "LAUNCHER", default_value = "ssh {}")]
    via: String,

    /// Where this command is on the named hosts [default: the same path as here]
    #[arg(long, value_name = "PATH")]
    braid: Option<String>,

    /// Test only devices of equal number, for a fabric whose rails are not routed to each other
    #[arg(long)]
    rails: bool,

    /// How long a pair may take to connect, or be silent
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = text::parse_period)]
    timeout: Duration,

    /// About how long each pair's bandwidth is timed
    #[arg(long, value_name = "MS", default_value_t = 200, value_parser = value_parser!(u64).range(1..=10_000))]
    sample_ms: u64,

    /// Print the pairs as JSON
    #[arg(long)]
    json: bool,

    /// Be one end, for the `braid ping` that started this process
    #[arg(long, hide = true, exclusive = true)]
    agent: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    if options.agent {
        return agent::serve().map(|()| ExitCode::SUCCESS);
    }
    let near = options.hosts.iter().rev().nth(1).map(String::as_str);
    let far = options.hosts.last().map(String::as_str);
    let mut ends = Ends([Host::start(near, options)?, Host::start(far, options)?]);
    let abouts = ends.ask([(); 2].map(|()| Order::open(options.timeout)))?;
    let mut matrix = Matrix::new(abouts, ends.0.each_ref().map(|host| host.name.clone()));
    let [rows, columns] = matrix.hosts.each_ref().map(|host| host.devices.len());
    let progress = Progress::new("Testing", rows as u64, true);
    for from in 0..rows {
        let targets: Vec<_> = (0..columns).filter(|&to| !options.rails || to == from).collect();
        for (slot, (connected, &to)) in ends.connect(from, &targets)?.into_iter().zip(&targets).enumerate() {
            let figures = match connected {
                Ok(()) => ends.measure(slot, Duration::from_millis(options.sample_ms))?,
                Err(why) => Err(why),
            };
            matrix.pairs.push(Pair::new(from, to, figures));
        }
        progress.advance(1);
    }
    drop(progress);
    matrix.finish(ends.ask([Order::Warnings, Order::Warnings])?);
    if options.json { text::print_json(&matrix) } else { text::print(&matrix) }?;
    Ok(u8::from(!matrix.all_work()).into())
}

/// The sending host and the receiving one. An outer error means that an agent is lost, and an inner one that a
/// pair failed.
struct Ends([Host; 2]);

impl Ends {
    /// Both hosts work at once.
    fn ask<T: serde::de::DeserializeOwned>(&mut self, orders: [Order; 2]) -> Result<[T; 2]> {
        self.0.iter_mut().zip(&orders).for_each(|(host, order)| host.tell(order));
        Ok([self.0[0].answer()?, self.0[1].answer()?])
    }

    /// Connects a whole row at once, so that its unreachable pairs cost one wait.
    fn connect(&mut self, from: usize, targets: &[usize]) -> Result<Vec<Outcome<()>>> {
        let devices = [vec![from; targets.len()], targets.to_vec()];
        let [near, far]: [Vec<Outcome<Handle>>; 2] = self.ask(devices.map(Order::Listen))?;
        let [near, far]: [Vec<Outcome<()>>; 2] = self.ask([far, near].map(Order::Connect))?;
        Ok(near.into_iter().zip(far).map(|(near, far)| near.and(far)).collect())
    }

    /// The median time of a burst and its answer, in seconds.
    fn time(&mut self, slot: usize, size: usize, burst: usize, count: usize) -> Result<Outcome<f64>> {
        let orders = [true, false].map(|leads| Order::Time(Volleys { slot, leads, size, burst, count }));
        let [near, far]: [Outcome<f64>; 2] = self.ask(orders)?;
        Ok(near.and_then(|seconds| far.and(Ok(seconds))))
    }

    /// Half a round trip in seconds, and bytes a second.
    fn measure(&mut self, slot: usize, sample: Duration) -> Result<Outcome<(f64, f64)>> {
        let [near, far]: [Outcome<()>; 2] = self.ask([Order::Check(slot), Order::Check(slot)])?;
        let round_trip = match near.and(far) {
            Ok(()) => self.time(slot, 8, 1, ROUND_TRIPS)?,
            Err(why) => Err(why),
        };
        let Ok(round_trip) = round_trip else { return Ok(round_trip.map(|_| Default::default())) };
        let mut burst = FIRST_BURST;
        loop {
            match self.time(slot, MESSAGE, burst, 1)? {
                Ok(seconds) if seconds < sample.as_secs_f64() / 4.0 => burst *= 4,
                timed => {
                    return Ok(timed.map(|seconds| (round_trip / 2.0, (burst * MESSAGE) as f64 / seconds)));
                }
            }
        }
    }
}
