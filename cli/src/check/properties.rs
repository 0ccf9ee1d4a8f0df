//! What every kind of table must say of its devices.

use anyhow::{Context, Result, ensure};
use braid_host::Properties;
use braid_host::sys::net::{PTR_CUDA, PTR_DMABUF, PTR_HOST};

/// What the host fills the struct with before it asks.
const UNSET: i32 = 0x5a5a_5a5a;

/// Applies the shared rules and then `own` to each device.
pub fn check(devices: &[Properties], own: impl Fn(&Properties) -> Result<()>) -> Result<()> {
    devices.iter().enumerate().try_for_each(|(index, device)| {
        let name = &device.name;
        ensure!(!name.is_empty(), "device {index} has no name");
        ensure!(devices[..index].iter().all(|other| other.name != *name), "two devices are named {name}");
        shared(device).and_then(|()| own(device)).with_context(|| format!("device {index} ({name})"))
    })
}

fn shared(device: &Properties) -> Result<()> {
    let fields = [
        ("guid", device.guid == 0x5a5a_5a5a_5a5a_5a5a),
        ("ptrSupport", device.ptr_support == UNSET),
        ("speed", device.speed == UNSET),
        ("port", device.port == UNSET),
        ("latency", device.latency.to_bits() == UNSET.cast_unsigned()),
        ("maxComms", device.max_comms == UNSET),
        ("maxRecvs", device.max_recvs == UNSET as usize),
        ("netDeviceType", device.net_device_type == UNSET),
        ("railId", device.rail == Some(0x5a5a)),
        ("planeId", device.plane == Some(0x5a5a)),
    ];
    let unset: Vec<_> = fields.iter().filter(|field| field.1).map(|field| field.0).collect();
    ensure!(unset.is_empty(), "getProperties did not write {}", unset.join(", "));
    let kinds = device.ptr_support;
    ensure!(
        kinds & PTR_HOST != 0 && kinds & !(PTR_HOST | PTR_CUDA | PTR_DMABUF) == 0,
        "ptrSupport is {kinds:#x}"
    );
    ensure!(device.max_comms > 0, "maxComms is {}", device.max_comms);
    ensure!(device.max_recvs > 0, "maxRecvs is not positive");
    Ok(())
}
