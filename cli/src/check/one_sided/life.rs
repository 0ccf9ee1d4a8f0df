//! Loading, set-up and teardown.

use anyhow::{Context, Result, ensure};
use braid_host::one_sided::Caller;
use braid_host::sys::gin::{DEVICE_GDAKI, DEVICE_GPI, DEVICE_PROXY};

use super::ranks::{self, Member, Operation, RANKS, Ranks, Signal};
use crate::check::properties;
use crate::check::subject::Subject;

pub fn load(subject: &Subject) -> Result<()> {
    let (plugin, communicator) = ranks::open(subject)?;
    ensure!(!plugin.name().is_empty(), "the table has no name");
    subject.devices(communicator.devices()?)?;
    Ok(communicator.finalize()?)
}

pub fn properties(subject: &Subject) -> Result<()> {
    let (plugin, communicator) = ranks::open(subject)?;
    let types = match (subject.has_queues(), subject.is_gin()) {
        (true, _) => plugin.gin_properties().map(|_| DEVICE_GDAKI..=DEVICE_GPI)?,
        (_, true) => DEVICE_PROXY..=DEVICE_GPI,
        _ => DEVICE_PROXY..=DEVICE_PROXY,
    };
    let devices = (0..communicator.devices()?).map(|device| communicator.properties(device));
    properties::check(&devices.collect::<Result<Vec<_>, _>>()?, |device| {
        ensure!(types.contains(&device.net_device_type), "netDeviceType is {}", device.net_device_type);
        ensure!(
            subject.has_queues() || device.max_recvs.is_power_of_two(),
            "maxRecvs is {}",
            device.max_recvs
        );
        Ok(())
    })
}

fn close(Member { window, team, communicator, .. }: Member) -> Result<()> {
    Ok(window.deregister().and(team.close()).and(communicator.finalize())?)
}

pub fn set_up(subject: &Subject) -> Result<()> {
    let caller = if subject.is_gin() { Caller::Gin } else { Caller::HostApi };
    ranks::connect(subject, caller, None)?.1.into_iter().try_for_each(|member| {
        let handle = member.window.device_handle();
        ensure!(
            !subject.has_queues() || (1..1 << 63).contains(&handle),
            "the handle for kernels is {handle:#x}"
        );
        close(member)
    })
}

/// Ranks that have each put to the next.
fn used(subject: &Subject) -> Result<Ranks> {
    let mut ranks = Ranks::new(subject, None)?;
    for rank in 0..RANKS {
        let signal = Some(Signal { index: 0, add: None, strong: false });
        ranks.put(rank, Operation { peer: (rank + 1) % RANKS, from: 0, to: 64, len: 8, signal })?;
    }
    // A put that is done may still be on its way, and its window must stay until it has landed.
    (0..RANKS).try_for_each(|rank| ranks.await_signal(rank, 0, 1))?;
    ranks.finish().map(|()| ranks)
}

pub fn health(subject: &Subject) -> Result<()> {
    used(subject)?.drivers.iter().try_for_each(|driver| {
        ensure!(!driver.has_failed()?, "it reports an error, though every call has succeeded");
        Ok(())
    })
}

pub fn teardown(subject: &Subject) -> Result<()> {
    for round in ["in the first communicator", "after the last finalize"] {
        let Ranks { drivers, members, .. } = used(subject).context(round)?;
        for (rank, (driver, member)) in drivers.into_iter().zip(members).enumerate() {
            driver.close(rank == 1).and(close(member)).with_context(|| format!("on rank {rank}, {round}"))?;
        }
    }
    Ok(())
}

pub fn finalize_twice(subject: &Subject) -> Result<()> {
    Ok(ranks::open(subject)?.1.finalize_twice()?)
}
