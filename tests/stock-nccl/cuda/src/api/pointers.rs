//! What the driver and the runtime say of an address.

use std::ffi::c_int;

use super::{Array, Error, Out, Result};
use crate::context;
use crate::memory::{self, HANDLE_DESCRIPTOR};

/// The start of `cudaPointerAttributes`.
#[repr(C)]
pub struct PointerAttributes {
    kind: c_int,
    device: c_int,
    device_address: usize,
    host_address: usize,
}

const UNREGISTERED: c_int = 0;
const HOST: c_int = 1;
const DEVICE: c_int = 2;

/// All zero for an address that CUDA does not know.
#[derive(Default)]
struct Facts {
    kind: c_int,
    device: c_int,
    address: usize,
    base: usize,
    bytes: usize,
    legacy: bool,
    handle_types: c_int,
}

impl Facts {
    fn of(address: usize) -> Option<Self> {
        let Ok(mapping) = memory::find(address) else {
            let (base, bytes) = memory::pinned_range(address)?;
            return Some(Self {
                kind: HOST,
                device: context::device(),
                address,
                base,
                bytes,
                ..Self::default()
            });
        };
        let properties = mapping.allocation.properties;
        Some(Self {
            kind: if properties.on_device() { DEVICE } else { HOST },
            device: properties.device,
            address,
            base: mapping.base,
            bytes: mapping.bytes,
            legacy: mapping.legacy,
            handle_types: if mapping.legacy { 0 } else { properties.handle_types & HANDLE_DESCRIPTOR },
        })
    }

    /// The numbers are those of `CUpointer_attribute`.
    fn tell(&self, attribute: c_int, out: &Out<c_int>) -> Result<()> {
        let wide = |value: usize| out.set_field(0, value);
        match attribute {
            // Memory from the virtual memory calls belongs to no context.
            1 => wide(if self.legacy { context::of(self.device) } else { 0 }),
            2 => out.set(self.kind),
            3 => wide(self.address),
            4 => wide(if self.kind == HOST { self.address } else { 0 }),
            // Addresses are never used twice, so a base will do for a buffer's id.
            7 | 11 | 19 => wide(self.base),
            8 => out.set(0),
            9 => out.set(self.device),
            10 => out.set(self.legacy.into()),
            12 | 18 => wide(self.bytes),
            13 | 15 => out.set((self.kind != UNREGISTERED).into()),
            14 => out.set(self.handle_types),
            _ => return Err(Error::NotSupported),
        }
        Ok(())
    }
}

calls! {
    fn cuPointerSetAttribute() {}

    fn cuPointerGetAttribute(value: Out<c_int>, attribute: c_int, address: usize) {
        Facts::of(address).ok_or(Error::InvalidValue)?.tell(attribute, &value)?;
    }

    fn cuPointerGetAttributes(count: u32, attributes: Array<c_int>, values: Array<*mut c_int>, address: usize) {
        let facts = Facts::of(address).unwrap_or_default();
        (0..count as usize).try_for_each(|index| facts.tell(attributes.get(index), &Out(values.get(index))))?;
    }

    fn cuMemGetAddressRange_v2(base: Out<usize>, bytes: Out<usize>, address: usize) {
        let mapping = memory::find(address).map_err(|_| Error::NotFound)?;
        base.set(mapping.base);
        bytes.set(mapping.bytes);
    }

    fn cudaPointerGetAttributes(attributes: Out<PointerAttributes>, address: usize) {
        let (kind, device_address, host_address) = if memory::is_device(address) {
            (DEVICE, address, 0)
        } else if memory::is_pageable(address) {
            (UNREGISTERED, 0, address)
        } else {
            (HOST, address, address)
        };
        attributes.set(PointerAttributes { kind, device: context::device(), device_address, host_address });
    }
}
