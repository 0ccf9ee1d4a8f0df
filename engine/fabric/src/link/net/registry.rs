//! The memory that one end of a link has registered.
//!
//! A region is registered on the link's own ports at once, and on another port only when that is needed. So a
//! dma-buf's descriptor is kept, since NCCL closes its own.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use braid_protocol::Cause;
use braid_protocol::link::Failure;
use braid_protocol::net::KEYS;
use nccl_plugin_api::net::{Memory, MemoryKind};
use nccl_plugin_api::{ErrorKind, Result};

use super::Messages;
use crate::ferry::{Cargo, Ferry, Stop, Way};
use crate::link::{About, Joint};
use crate::rdma::{Loopback, OfferFlags, Range, Registration};
use crate::setup::STANDBY_KEY;

/// Registers memory for one end of a link.
pub struct Registrar(pub(crate) Arc<Joint<Messages>>);

/// Registered memory. The default one is empty.
#[derive(Default)]
pub struct Region {
    id: u32,
    device: bool,
}

impl Region {
    #[inline]
    pub(super) fn id(&self) -> u32 {
        self.id
    }

    pub(super) fn is_device(&self) -> bool {
        self.device
    }
}

/// What the data path knows of a region.
#[derive(Clone, Copy, Default)]
pub(super) struct Keys {
    pub local: [u32; KEYS],
    pub remote: [u32; KEYS],
    /// A bit for each place that holds a key.
    pub places: u16,
    pub flags: OfferFlags,
    /// The range that the CPU may touch; empty for device memory.
    host: (u64, u64),
}

impl Keys {
    #[inline]
    pub fn is_host_memory(&self, address: u64, len: u32) -> bool {
        address >= self.host.0 && address.saturating_add(len.into()) <= self.host.1
    }
}

/// Held for all slow work on a link's memory, and taken before the link's own lock.
#[derive(Default)]
pub(crate) struct Registry {
    /// By region id, less one.
    entries: Vec<Option<Entry>>,
    free: Vec<u32>,
    /// The port whose key stands in the spare place.
    standby: Option<usize>,
    standby_lacks_keys: bool,
    /// A bit for each key's place whose port has been given a loopback for flushes.
    flushable: u16,
    ferry: Ferry,
    device_regions: usize,
}

struct Entry {
    address: usize,
    len: usize,
    kind: MemoryKind,
    dma_buf: Option<(OwnedFd, u64)>,
    registrations: Vec<(usize, Arc<Registration>)>,
}

impl Entry {
    pub fn is_device_memory(&self, address: u64, len: usize) -> bool {
        let offset = usize::try_from(address).ok().and_then(|address| address.checked_sub(self.address));
        self.kind == MemoryKind::Device && offset.is_some_and(|offset| offset.saturating_add(len) <= self.len)
    }

    /// Its registration on a port, which is made if need be.
    pub fn on(&mut self, port: usize, about: &About) -> std::result::Result<Arc<Registration>, String> {
        if let Some((_, made)) = self.registrations.iter().find(|(on, _)| *on == port) {
            return Ok(made.clone());
        }
        let dma_buf = self.dma_buf.as_ref().map(|(fd, offset)| (fd.as_fd(), *offset));
        // NCCL chose its protocols for the device's own place on the bus. From further off, a flag could pass its data.
        let strict = about.plan.members(about.end).all(|member| member != port);
        let range = Range { address: self.address, len: self.len, kind: self.kind, dma_buf, strict };
        // SAFETY: NCCL asked for this range, and the entry is dropped when NCCL deregisters it.
        let made = unsafe { about.ports()[port].register(range) }?;
        self.registrations.push((port, made.clone()));
        Ok(made)
    }

    fn keys(&mut self, standby: Option<usize>, about: &About) -> std::result::Result<Keys, String> {
        let mut keys = Keys::default();
        if self.kind == MemoryKind::Host {
            keys.host = (self.address as u64, self.address.saturating_add(self.len) as u64);
        }
        for (place, port) in
            about.plan.members(about.end).enumerate().chain(standby.map(|port| (STANDBY_KEY, port)))
        {
            match self.on(port, about) {
                Ok(made) => {
                    keys.places |= 1 << place;
                    (keys.local[place], keys.remote[place]) = (made.region.local_key, made.region.remote_key);
                }
                // A dead device carries nothing more, and must not stop the others.
                Err(_) if about.ports()[port].nic.failed.load(Ordering::Relaxed) => {}
                Err(why) => return Err(why),
            }
        }
        keys.flags = OfferFlags::new(keys.places > 1, self.kind == MemoryKind::Host);
        Ok(keys)
    }
}

impl Registry {
    /// The port whose key stands in this place.
    pub fn port_at(&self, place: usize, about: &About) -> Option<usize> {
        about.plan.members(about.end).nth(place).or(self.standby)
    }

    fn entry(&mut self, region: u32) -> Option<&mut Entry> {
        self.entries.get_mut((region as usize).checked_sub(1)?)?.as_mut()
    }

    /// Reaches device memory, by the `preferred` port if it can, and gives what was fetched.
    pub fn ferry(
        &mut self,
        stop: Stop,
        cargo: &Cargo,
        preferred: Option<usize>,
        about: &About,
    ) -> std::result::Result<Vec<u8>, String> {
        let entry =
            (stop.region as usize).checked_sub(1).and_then(|index| self.entries.get_mut(index)?.as_mut());
        let entry = entry
            .filter(|it| it.is_device_memory(stop.address, stop.len as usize))
            .ok_or("a buffer lies outside its registration")?;
        let mut key = |_, port| Ok(entry.on(port, about)?.region.remote_key);
        self.ferry.cross(&[stop], cargo, preferred, &mut way(about, &mut key))
    }

    /// Pushes home what a port wrote to the GPU, if it can. Otherwise the next flush by any port must do.
    fn flush_through(&mut self, port: usize, about: &About) {
        let mut entries = self.entries.iter_mut().flatten();
        let Some(entry) = entries.find(|entry| entry.kind == MemoryKind::Device) else { return };
        let stop = Stop { region: 0, address: entry.address as u64, len: 1 };
        let mut key = |_, port| Ok(entry.on(port, about)?.region.remote_key);
        if let Err(why) = self.ferry.by_nic(port, &[stop], &Cargo::Fetch, &mut way(about, &mut key)) {
            log::debug!("{} cannot flush device memory: {why}", about.ports()[port]);
        }
    }
}

fn way<'a>(about: &'a About, key: crate::ferry::Keys<'a>) -> Way<'a> {
    let (shared, who, abandoned) = (&*about.shared, &about.ends, &about.abandoned);
    Way { shared, who, class: about.class(), near: about.plan.members(about.end).collect(), abandoned, key }
}

impl Joint<Messages> {
    /// Gives a standby's port the spare key of every region.
    pub fn adopt(&self, port: usize) -> std::result::Result<(), String> {
        let mut registry = self.stores.lock();
        if (registry.standby == Some(port) && !registry.standby_lacks_keys)
            || self.about.plan.members(self.about.end).any(|member| member == port)
        {
            return Ok(());
        }
        // Flushes reach only the standby that holds the spare key, and NCCL may not have asked for the last one's.
        if let Some(last) = registry.standby.filter(|_| self.about.flushes()) {
            registry.flush_through(last, &self.about);
        }
        let keys = |entry: &mut Option<Entry>| {
            entry.as_mut().map_or(Ok(Keys::default()), |it| it.keys(Some(port), &self.about))
        };
        let keys = registry.entries.iter_mut().map(keys).collect::<std::result::Result<Vec<_>, _>>()?;
        self.with_end(|end| end.wires.load.regions[1..].copy_from_slice(&keys));
        (registry.standby, registry.standby_lacks_keys) = (Some(port), false);
        registry.flushable &= !(1 << STANDBY_KEY);
        self.prepare_flushes(&mut registry);
        Ok(())
    }

    /// Registers a new region. A standby that is gone is left out, and one that refuses it is dropped.
    fn keys_of_new(
        self: &Arc<Self>,
        entry: &mut Entry,
        registry: &mut Registry,
    ) -> std::result::Result<Keys, String> {
        let own = entry.keys(None, &self.about)?;
        let Some(port) = registry.standby else { return Ok(own) };
        if self.with_end(|end| end.wires.has_strand_on(port)) == Some(true) {
            match entry.keys(Some(port), &self.about) {
                Ok(keys) => return Ok(keys),
                Err(why) => log::info!("{}: dropping a standby: {why}", self.about.ends),
            }
            self.with_end(|end| {
                end.wires.lose_port(port, Cause::Unfit);
                self.tend(end);
            });
        }
        registry.standby_lacks_keys = true;
        Ok(own)
    }

    /// If this fails, the first flush goes by the ferry and tries again.
    pub fn give_loopback(&self, place: usize, port: usize) {
        let about = &self.about;
        match Loopback::new(&about.ports()[port], 1, about.plan.class, &about.shared.settings) {
            Ok(loopback) => {
                _ = self.with_end(|end| end.core.flusher.install(place, loopback, &mut end.wires))
            }
            Err(why) => about.shared.path_lines.warn(|| {
                format!(
                    "{}: {} cannot flush GPU memory, so flushes take a slower way: {why}",
                    about.ends,
                    about.ports()[port]
                )
            }),
        }
    }

    /// Gives each port in use a loopback, once this end receives into device memory.
    fn prepare_flushes(&self, registry: &mut Registry) {
        let about = &self.about;
        if !about.flushes() || registry.device_regions == 0 {
            return;
        }
        for (place, port) in
            about.plan.members(about.end).enumerate().chain(registry.standby.map(|it| (STANDBY_KEY, it)))
        {
            if registry.flushable & 1 << place == 0 {
                registry.flushable |= 1 << place;
                self.give_loopback(place, port);
            }
        }
    }
}

impl Registrar {
    pub fn register(&self, memory: Memory<'_>) -> Result<Region> {
        let (joint, Memory { address, len, kind, .. }) = (&self.0, memory);
        if len == 0 {
            return Ok(Region::default());
        }
        let fail = |why: String| joint.about.ends.error(ErrorKind::System, why);
        let dma_buf = memory.dma_buf.map(|it| Ok((it.fd.try_clone_to_owned()?, it.offset))).transpose();
        let dma_buf = dma_buf.map_err(|error: std::io::Error| {
            fail(format!("cannot keep a dma-buf: {error}; check ulimit -n"))
        })?;
        let mut entry = Entry { address, len, kind, dma_buf, registrations: Vec::new() };

        let mut registry = joint.stores.lock();
        let keys = joint.keys_of_new(&mut entry, &mut registry).map_err(fail)?;
        let id = registry.free.pop().unwrap_or_else(|| {
            registry.entries.push(None);
            registry.entries.len().try_into().unwrap_or(u32::MAX)
        });
        registry.entries[id as usize - 1] = Some(entry);
        joint.with_end(|end| {
            end.wires.load.regions.resize(registry.entries.len() + 1, Keys::default());
            end.wires.load.regions[id as usize] = keys;
        });
        let device = kind == MemoryKind::Device;
        registry.device_regions += usize::from(device);
        joint.prepare_flushes(&mut registry);
        Ok(Region { id, device })
    }

    /// NCCL frees the memory next. A request that still lies in it, as after an abort, ends the link.
    pub fn deregister(&self, region: Region) {
        if region.id == 0 {
            return;
        }
        self.0.with_end(|end| {
            if end.core.uses(region.id) {
                end.core.half.link().fail(Failure::Deregistered, &mut end.wires);
                self.0.about.abandoned.store(true, Ordering::Relaxed);
            }
        });
        // This waits for a ferry that is out.
        let mut registry = self.0.stores.lock();
        if registry.entry(region.id).is_none() {
            return;
        }
        self.0.with_end(|end| end.wires.load.regions[region.id as usize] = Keys::default());
        registry.entries[region.id as usize - 1] = None;
        registry.free.push(region.id);
        registry.device_regions -= usize::from(region.device);
    }
}
