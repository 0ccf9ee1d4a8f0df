//! Our tables against the debug information in NCCL's own wheel.

use std::collections::BTreeMap;
use std::mem::offset_of;

use braid_dwarf::{Layouts, Member};
use braid_rig::wheel;
use nccl_plugin_api::sys::net::*;
use nccl_plugin_api::sys::{gin, rma};

/// A Rust type, and the C types that it claims to mirror.
struct Mirror {
    c_types: &'static [&'static str],
    bytes: usize,
    fields: BTreeMap<String, Member>,
}

/// `regMrDmaBuf` and `reg_mr_dma_buf` are one name.
fn plain(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

fn size_of_field<T, Field>(_: fn(&T) -> &Field) -> usize {
    size_of::<Field>()
}

/// A nested field is compared under its last name, which flattens `CommCalls` into its table.
macro_rules! mirror {
    ($type:ty, $c_types:expr, $($($path:ident).+)*) => {
        Mirror {
            c_types: &$c_types,
            bytes: size_of::<$type>(),
            fields: BTreeMap::from([$((
                plain([$(stringify!($path)),+].last().unwrap()),
                Member {
                    bit_offset: 8 * offset_of!($type, $($path).+),
                    bits: 8 * size_of_field(|value: &$type| &value.$($path).+),
                },
            )),*]),
        }
    };
}

macro_rules! properties {
    ($type:ty, $c_type:literal, $($own:ident)*) => {
        mirror!($type, [$c_type],
            name pci_path guid ptr_support reg_is_global force_flush speed port latency max_comms max_recvs
            net_device_type net_device_version v_props max_p2p_bytes max_coll_bytes $($own)*)
    };
}

macro_rules! table {
    ($type:ty, $c_type:literal, $($own:ident)*) => {
        mirror!($type, [$c_type],
            name init devices get_properties listen connect comm.accept comm.reg_mr comm.reg_mr_dma_buf
            comm.dereg_mr comm.isend comm.irecv comm.iflush comm.test comm.close_send comm.close_recv
            comm.close_listen comm.get_device_mr comm.irecv_consumed make_v_device $($own)*)
    };
}

fn net_mirrors() -> Vec<Mirror> {
    vec![
        mirror!(VDeviceProps<4>, ["ncclNetVDeviceProps_v10_t", "ncclNetVDeviceProps_v11_t"], ndevs devs),
        mirror!(VDeviceProps<8>, ["ncclNetVDeviceProps_v12_t"], ndevs devs),
        mirror!(
            CommConfig,
            ["ncclNetCommConfig_v10_t", "ncclNetCommConfig_v11_t", "ncclNetCommConfig_v12_t"],
            traffic_class
        ),
        mirror!(CommAttr, ["ncclNetCommAttr_v11_t", "ncclNetCommAttr_v12_t"],
            max_concurrent_peers min_concurrent_peers max_flows_per_peer min_flows_per_peer),
        mirror!(NetAttr, ["ncclNetAttr_v11_t", "ncclNetAttr_v12_t"], send_comm_attr recv_comm_attr op algo proto),
        properties!(PropertiesV10, "ncclNetProperties_v10_t",),
        properties!(PropertiesV11, "ncclNetProperties_v11_t", max_multi_request_size),
        properties!(PropertiesV12, "ncclNetProperties_v12_t", max_multi_request_size rail_id plane_id),
        table!(TableV10, "ncclNet_v10_t",),
        table!(TableV11, "ncclNet_v11_t", finalize set_net_attr),
        table!(TableV12, "ncclNet_v12_t", finalize set_net_attr),
    ]
}

/// The one Rust type has one name for what C calls `ginProgress` or `rmaProgress`.
macro_rules! rma_table {
    ($type:ty, $c_type:literal, $progress:literal) => {{
        let mut table = mirror!($type, [$c_type],
            name init devices get_properties listen connect create_context reg_mr_sym reg_mr_sym_dma_buf dereg_mr_sym
            destroy_context close_coll close_listen iput iput_signal iget iflush test progress query_last_error finalize);
        let progress = table.fields.remove("progress").unwrap();
        table.fields.insert(plain($progress), progress);
        table
    }};
}

fn one_sided_mirrors() -> Vec<Mirror> {
    vec![
        rma_table!(rma::TableV13, "ncclGin_v13_t", "ginProgress"),
        rma_table!(rma::TableV14, "ncclRma_v14_t", "rmaProgress"),
        mirror!(rma::Config, ["ncclRmaConfig_v14_t"], n_contexts traffic_class rank_stride),
        mirror!(gin::Properties, ["ncclGinProperties_v14_t"], supports_strong_signals supports_va_signals),
        mirror!(gin::ConfigV13, ["ncclGinConfig_v13_t"], n_signals n_counters n_contexts queue_depth traffic_class),
        mirror!(gin::ConfigV14, ["ncclGinConfig_v14_t"],
            n_signals n_counters n_contexts queue_depth traffic_class backend_version rank_stride),
        mirror!(gin::DeviceHandle, ["ncclNetDeviceHandle_v11_t"],
            net_device_type net_device_version handle size needs_proxy_progress),
        mirror!(gin::TableV14, ["ncclGin_v14_t"],
            name init devices get_gin_properties get_properties listen connect create_context reg_mr_sym
            reg_mr_sym_dma_buf dereg_mr_sym destroy_context close_coll close_listen gin_progress query_last_error finalize),
    ]
}

fn differences(mirrors: &[Mirror]) -> Vec<String> {
    differences_in(wheel::NCCL_VERSION, mirrors)
}

/// Every way in which `mirrors` differ from the types of one release.
fn differences_in(release: &str, mirrors: &[Mirror]) -> Vec<String> {
    let names: Vec<_> = mirrors.iter().flat_map(|mirror| mirror.c_types).copied().collect();
    let layouts = Layouts::read(&wheel::libnccl(release).unwrap(), &names).unwrap();
    let mut differences = Vec::new();
    for (mirror, name) in
        mirrors.iter().flat_map(|mirror| mirror.c_types.iter().map(move |name| (mirror, name)))
    {
        let in_c = layouts.get(name).unwrap();
        if in_c.bytes != mirror.bytes {
            differences.push(format!("{name} has {} bytes in C and {} in Rust", in_c.bytes, mirror.bytes));
        }
        let mut unmatched = mirror.fields.clone();
        // A nested structure has a mirror of its own.
        for (member, place) in in_c.members.iter().filter(|(path, _)| !path.contains('.')) {
            match unmatched.remove(&plain(member)) {
                None => differences.push(format!("{name}.{member} is not in Rust")),
                Some(ours) if ours == *place => {}
                Some(ours) => {
                    differences.push(format!("{name}.{member} is {place:?} in C and {ours:?} in Rust"))
                }
            }
        }
        differences.extend(unmatched.keys().map(|field| format!("{name}.{field} is not in C")));
    }
    differences
}

#[test]
fn every_net_type_has_the_sizes_and_offsets_of_nccls_own() {
    assert_eq!(differences(&net_mirrors()), [""; 0]);
}

#[test]
fn every_rma_and_gin_type_has_the_sizes_and_offsets_of_nccls_own() {
    let mut mirrors = one_sided_mirrors();
    assert_eq!(differences(&mirrors), [""; 0]);
    mirrors.push(rma_table!(rma::TableV15, "ncclRma_v15_t", "rmaProgress"));
    mirrors.push(mirror!(rma::Config, ["ncclRmaConfig_v15_t"], n_contexts traffic_class rank_stride));
    assert_eq!(differences_in("2.31.2", &mirrors), [""; 0]);
}

#[test]
fn a_type_of_the_wrong_version_is_caught() {
    let found = differences(&[properties!(PropertiesV11, "ncclNetProperties_v12_t", max_multi_request_size)]);
    for expected in ["bytes in C", ".railId is not in Rust", ".vProps is Member", ".maxP2pBytes is Member"] {
        assert!(found.iter().any(|difference| difference.contains(expected)), "{expected}: {found:#?}");
    }
}

mod profiler;
