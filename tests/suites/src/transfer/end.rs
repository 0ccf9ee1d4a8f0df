//! The process at one end of a transfer.

use std::thread;
use std::time::{Duration, Instant};

use braid_host::traffic::{End, Flow, Plan};
use braid_host::{Builtin, Comm, Context, Error, Net, log};
use braid_rig::wheel;
use serde::{Deserialize, Serialize};

use super::{Line, Setup, Table, now};
use crate::{Channel, cases};

/// The guest's kernel is the NIC, and needs the CPU.
const IDLE: Duration = Duration::from_micros(500);
const ORDERS_EVERY: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
pub enum Order {
    Report,
    /// Report, wait to be told the number of messages in all, and go on until then.
    Conclude,
    /// Close the connection, report, and exit.
    Close,
}

/// What has happened since the last report.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// When each message was done.
    pub done: Vec<Duration>,
    pub lines: Vec<Line>,
    pub error: Option<String>,
}

pub fn send(setup: Setup, parent: &mut Channel) {
    let (context, device) = open(setup);
    let comm = parent.connect(&context, device).unwrap();
    serve(comm, setup, parent);
}

pub fn receive(setup: Setup, parent: &mut Channel) {
    let (context, device) = open(setup);
    let comm = parent.accept(&context, device).unwrap();
    serve(comm, setup, parent);
}

fn open(setup: Setup) -> (Context, usize) {
    log::echo(false);
    let context = match setup.table {
        Table::Braid => cases::braid(),
        Table::Stock => {
            Net::builtin(wheel::libnccl(wheel::NCCL_VERSION).unwrap(), Builtin::Ib).unwrap().init().unwrap()
        }
    };
    let all = Vec::from_iter(0..context.devices().unwrap());
    let device = if setup.fused && all.len() > 1 { context.fuse(&all).unwrap() } else { 0 };
    (context, device)
}

fn serve<Kind>(mut comm: Comm<Kind>, setup: Setup, parent: &mut Channel)
where
    for<'a> End<'a, Kind>: Flow,
{
    let (plan, mut report) = (setup.plan(), Report::default());
    obey(&mut comm, &plan, &mut report, parent);
    drop(comm);
    tell(&mut report, parent);
}

fn obey<Kind>(comm: &mut Comm<Kind>, plan: &Plan, report: &mut Report, parent: &mut Channel)
where
    for<'a> End<'a, Kind>: Flow,
{
    let mut flow = End::new(comm, plan).unwrap();
    let mut failed = false;
    parent.send(&());
    parent.recv::<()>();
    loop {
        let start = Instant::now();
        while start.elapsed() < ORDERS_EVERY {
            let before = flow.done();
            match if failed { Ok(false) } else { flow.step() } {
                Ok(true) => report.done.extend((before..flow.done()).map(|_| now())),
                Ok(false) => thread::sleep(IDLE),
                Err(error @ Error::Call { .. }) => (failed, report.error) = (true, Some(error.to_string())),
                Err(wrong_data) => panic!("{wrong_data}"),
            }
        }
        match parent.has_message().then(|| parent.recv()) {
            None => {}
            Some(Order::Report) => tell(report, parent),
            Some(Order::Conclude) => {
                tell(report, parent);
                flow.end_after(parent.recv());
            }
            Some(Order::Close) => return,
        }
    }
}

fn tell(report: &mut Report, parent: &mut Channel) {
    report.lines = log::take().into_iter().map(Line::from).collect();
    parent.send(&std::mem::take(report));
}
