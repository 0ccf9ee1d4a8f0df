use std::ffi::c_int;
use std::mem::MaybeUninit;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::builtin::LastError;
use crate::error::{check, required};
use crate::library::text;
use crate::sys::net::{GetProperties, PropertiesV10, PropertiesV11, PropertiesV12};

/// A device's properties, from any version of the table. A field that the version lacks is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Properties {
    pub name: String,
    pub pci_path: Option<String>,
    pub guid: u64,
    /// The `sys::net::PTR_*` bits.
    pub ptr_support: c_int,
    pub reg_is_global: bool,
    pub force_flush: bool,
    /// Mbit/s.
    pub speed: c_int,
    pub port: c_int,
    /// Microseconds.
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: usize,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    /// The physical devices behind this one.
    pub members: Vec<c_int>,
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
    pub max_multi_request_size: Option<c_int>,
    pub rail: Option<i16>,
    pub plane: Option<i16>,
}

impl Properties {
    /// Calls a table's `getProperties`.
    pub(crate) fn ask<P: Raw>(
        get: Option<GetProperties<P>>,
        device: c_int,
        last_error: &Option<LastError>,
    ) -> Result<Self> {
        let get = required("getProperties", get)?;
        let mut raw = MaybeUninit::<P>::uninit();
        // SAFETY: any bytes are valid properties, and a plugin that succeeds has set the strings. NCCL does
        // not clear the struct, so a field that the plugin forgets must show.
        unsafe {
            raw.as_mut_ptr().write_bytes(0x5a, 1);
            check(last_error, "getProperties", get(device, raw.as_mut_ptr()))?;
            Ok(raw.assume_init_ref().read())
        }
    }
}

/// The properties of one version.
pub(crate) trait Raw {
    /// # Safety
    /// The strings are null or valid.
    unsafe fn read(&self) -> Properties;
}

macro_rules! raw {
    ($type:ty, $($field:ident = $source:ident),*) => {
        impl Raw for $type {
            unsafe fn read(&self) -> Properties {
                // SAFETY: the caller's promise.
                let (name, pci_path) = unsafe { (text(self.name), text(self.pci_path)) };
                let members = usize::try_from(self.v_props.ndevs).unwrap_or(0);
                let common = Properties {
                    name: name.unwrap_or_default(),
                    pci_path,
                    guid: self.guid,
                    ptr_support: self.ptr_support,
                    reg_is_global: self.reg_is_global != 0,
                    force_flush: self.force_flush != 0,
                    speed: self.speed,
                    port: self.port,
                    latency: self.latency,
                    max_comms: self.max_comms,
                    max_recvs: usize::try_from(self.max_recvs).unwrap_or(0),
                    net_device_type: self.net_device_type,
                    net_device_version: self.net_device_version,
                    members: self.v_props.devs.iter().take(members).copied().collect(),
                    max_p2p_bytes: self.max_p2p_bytes,
                    max_coll_bytes: self.max_coll_bytes,
                    max_multi_request_size: None,
                    rail: None,
                    plane: None,
                };
                Properties { $($field: Some(self.$source),)* ..common }
            }
        }
    };
}

raw!(PropertiesV10,);
raw!(PropertiesV11, max_multi_request_size = max_multi_request_size);
raw!(PropertiesV12, max_multi_request_size = max_multi_request_size, rail = rail_id, plane = plane_id);
