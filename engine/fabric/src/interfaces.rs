//! Which IP interfaces to use, chosen as NCCL chooses them.

use std::net::{IpAddr, ToSocketAddrs};

use braid_ffi::net::{InterfaceAddress, running_interfaces};
use nccl_plugin_api::Result;

use crate::names::NameList;
use crate::settings::{Family, Settings, Subnet};
use crate::{joined, system_error, usage_error};

/// NCCL lists no more than this.
const MAX_INTERFACES: usize = 16;

/// One address for each chosen interface; never none.
pub(crate) fn choose(settings: &Settings) -> Result<Vec<InterfaceAddress>> {
    let all =
        running_interfaces().map_err(|error| system_error(format_args!("getifaddrs failed: {error}")))?;
    let matching = |list: &str| {
        let list = NameList::parse(list);
        let mut chosen: Vec<InterfaceAddress> = Vec::new();
        for candidate in &all {
            let ip = candidate.address.ip();
            let allowed = settings.socket_family.is_none_or(|family| family == Family::of(ip))
                && ip != IpAddr::V6(std::net::Ipv6Addr::LOCALHOST)
                && list.select(&candidate.name, None).is_some();
            if allowed && chosen.len() < MAX_INTERFACES && chosen.iter().all(|it| it.name != candidate.name) {
                chosen.push(candidate.clone());
            }
        }
        Some(chosen).filter(|chosen| !chosen.is_empty())
    };
    let near_root = || {
        let root = settings.root_address.as_ref()?.to_socket_addrs().ok()?.next()?;
        let near = all.iter().find(|it| Subnet(it.address.ip(), it.prefix_len).contains(root.ip()))?;
        Some(vec![near.clone()])
    };
    // NCCL ignores a value of one character.
    let asked = settings.interfaces.as_deref().filter(|list| list.len() > 1);
    let chosen = match asked {
        Some(list) => matching(list),
        None => matching("ib")
            .or_else(near_root)
            .or_else(|| ["^docker,lo,virbr", "docker", "lo", "virbr"].into_iter().find_map(matching)),
    };
    chosen.ok_or_else(|| {
        usage_error(format_args!(
            "no interface fits NCCL_SOCKET_IFNAME={}{}; those that are up are [{}]",
            asked.unwrap_or("(unset)"),
            if settings.socket_family.is_some() { " and NCCL_SOCKET_FAMILY" } else { "" },
            joined(all.iter().map(describe), ", "),
        ))
    })
}

pub(crate) fn describe(interface: &InterfaceAddress) -> String {
    format!("{} {}", interface.name, interface.address.ip())
}
