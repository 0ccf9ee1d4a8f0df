//! The profiler's tables. A descriptor is compared leaf by leaf, since Rust nests what C repeats.

use nccl_plugin_api::sys::profiler::*;

use super::*;

type Leaves = BTreeMap<String, Member>;

/// The fields of one Rust structure at `path` in a descriptor, under the name of the union's member.
macro_rules! part {
    ($descriptor:ty, $member:ident $(.$inner:ident)*: $type:ty, $($field:ident)*) => {{
        let base = 8 * offset_of!($descriptor, body.$member $(.$inner)*);
        let place = |(name, it): (String, Member)| {
            (format!("{}.{name}", plain(stringify!($member))), Member { bit_offset: base + it.bit_offset, ..it })
        };
        mirror!($type, [], $($field)*).fields.into_iter().map(place).collect::<Leaves>()
    }};
}

macro_rules! since_v4 {
    ($d:ty, [$($coll:tt)*], [$($p2p:tt)*]) => {
        vec![
            mirror!($d, [], r#type parent_obj rank).fields,
            part!($d, coll $($coll)*: CollV4,
                seq_number func send_buff recv_buff count root datatype n_channels n_warps algo proto),
            part!($d, p2p $($p2p)*: P2pV4, func buff datatype count peer n_channels),
            part!($d, proxy_op: ProxyOp, pid channel_id peer n_steps chunk_size is_send),
            part!($d, proxy_step: ProxyStep, step),
            part!($d, kernel_ch: KernelCh, channel_id p_timer),
            part!($d, net_plugin: NetPlugin, id data),
        ]
    };
}

/// `$event` leads from a member to its fields of version 5, and `$coll` does so for a collective.
macro_rules! since_v5 {
    ($d:ty, [$($coll:tt)*], [$($event:tt)*]) => {
        [since_v4!($d, [$($coll)*.v4], [$($event)*.v4]), vec![
            part!($d, coll $($coll)*: CollV5, parent_group),
            part!($d, p2p $($event)*: P2pV5, parent_group),
            part!($d, group_api: GroupApi, graph_captured group_depth),
            part!($d, coll_api $($event)*: CollApi, func count datatype root stream graph_captured),
            part!($d, p2p_api $($event)*: P2pApi, func count datatype stream graph_captured),
            part!($d, kernel_launch: KernelLaunch, stream),
        ]].concat()
    };
}

macro_rules! since_v6 {
    ($d:ty, [$($coll:tt)*], [$($event:tt)*]) => {
        [since_v5!($d, [$($coll)*], [$($event)*]), vec![
            part!($d, ce_coll $($event)*: CeColl, seq_number func send_buff recv_buff count root datatype
                sync_strategy intra_batch_sync batch_size num_batches ce_seq_num stream),
            part!($d, ce_coll_sync: CeCollSync, is_complete n_ranks),
            part!($d, ce_coll_batch: CeCollBatch, num_ops total_bytes use_intra_sync),
        ]].concat()
    };
}

fn v7() -> Vec<Leaves> {
    let added = vec![
        part!(DescriptorV7, coll: CollV7, kernel_variant is_sym_coll user_tag),
        part!(DescriptorV7, p2p: Tagged<P2pV5>, user_tag),
        part!(DescriptorV7, coll_api: Tagged<CollApi>, user_tag),
        part!(DescriptorV7, p2p_api: Tagged<P2pApi>, user_tag),
        part!(DescriptorV7, ce_coll: Tagged<CeColl>, user_tag),
        part!(DescriptorV7, kernel_phase: KernelPhase, channel_id phase_id phase_name p_timer),
    ];
    [since_v6!(DescriptorV7, [.v5], [.event]), added].concat()
}

fn leaves(layouts: &Layouts, name: &str) -> (usize, Leaves) {
    let structure = layouts.get(name).unwrap();
    let is_leaf = |path: &str| structure.members.keys().all(|other| !other.starts_with(&format!("{path}.")));
    let leaves =
        structure.members.iter().filter(|it| is_leaf(it.0)).map(|(path, place)| (plain(path), *place));
    (structure.bytes, leaves.collect())
}

#[test]
fn every_profiler_type_has_the_sizes_and_offsets_of_nccls_own() {
    macro_rules! calls {
        ($type:ty) => {
            vec![mirror!($type, [], name init start_event stop_event record_event_state finalize).fields]
        };
    }
    let word = |bits| Member { bit_offset: 0, bits };
    let states = [
        ("proxystep.transsize", 64),
        ("proxyctrl.appendedproxyops", 32),
        ("netplugin.data", 64),
        ("kernelch.ptimer", 64),
    ];
    let states = vec![Leaves::from(states.map(|(name, bits)| (name.to_owned(), word(bits))))];
    let types = [
        ("ncclProfiler_v4_t", size_of::<TableV4>(), calls!(TableV4)),
        ("ncclProfiler_v5_t", size_of::<TableV5>(), calls!(TableV5)),
        ("ncclProfiler_v6_t", size_of::<TableV6>(), calls!(TableV6)),
        ("ncclProfiler_v7_t", size_of::<TableV7>(), calls!(TableV7)),
        ("ncclProfilerEventDescr_v4_t", size_of::<DescriptorV4>(), since_v4!(DescriptorV4, [], [])),
        ("ncclProfilerEventDescr_v5_t", size_of::<DescriptorV5>(), since_v5!(DescriptorV5, [], [])),
        ("ncclProfilerEventDescr_v6_t", size_of::<DescriptorV6>(), since_v6!(DescriptorV6, [], [])),
        ("ncclProfilerEventDescr_v7_t", size_of::<DescriptorV7>(), v7()),
        ("ncclProfilerEventStateArgs_v4_t", size_of::<StateArgs>(), states.clone()),
        ("ncclProfilerEventStateArgs_v5_t", size_of::<StateArgs>(), states),
    ];
    for release in [wheel::NCCL_VERSION, "2.31.2"] {
        let types: Vec<_> = types.iter().filter(|it| release == "2.31.2" || !it.0.contains("v7")).collect();
        let names: Vec<_> = types.iter().map(|it| it.0).collect();
        let layouts = Layouts::read(&wheel::libnccl(release).unwrap(), &names).unwrap();
        for (name, bytes, parts) in types {
            let ours = parts.iter().flatten().map(|(path, place)| (path.replace("r#", ""), *place)).collect();
            assert_eq!((*bytes, ours), leaves(&layouts, name), "{name} in {release}");
        }
    }
}
