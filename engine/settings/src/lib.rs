//! Every setting, in one table that also yields `docs/settings.md`.
//!
//! The environment is read once, in `init`, and never written.

mod value;

use std::time::Duration;

use value::Reader;
pub use value::{Family, Level, Subnet, Transport};

macro_rules! settings {
    ($group:ident: $($field:ident: $type:ty = $name:literal, $default:literal $(, $range:expr)? => $meaning:literal;)*) => {
        #[derive(Clone, Debug)]
        pub struct $group {
            $(#[doc = concat!("`", $name, "`. ", $meaning)] pub $field: $type,)*
        }

        impl $group {
            /// Each variable, with its default and its meaning.
            const TABLE: &[(&str, &str, &str)] = &[$(($name, $default, $meaning)),*];

            fn read_table(reader: &mut Reader<'_>) -> Self {
                Self { $($field: reader.read($name, $default, None $(.or(Some($range)))?),)* }
            }
        }
    };
}

const DAY_MS: i64 = 86_400_000;

settings! { Settings:
    transport: Transport = "BRAID_TRANSPORT", "auto"
        => "`auto` is RDMA, with TCP as a last resort that is warned about. `rdma` never uses TCP for data. `tcp` never uses RDMA.";
    give_up: Duration = "BRAID_GIVE_UP_MS", "60000", 1..=DAY_MS
        => "How long requests wait while every path to their peer is gone.";
    setup_timeout: Duration = "BRAID_SETUP_TIMEOUT_MS", "600000", 1..=DAY_MS
        => "How long `connect` and `accept` wait for the peer.";
    abort_on_error: bool = "BRAID_ABORT_ON_ERROR", "0"
        => "1 aborts the process when an open connection fails for good, for jobs that never look at NCCL's errors.";

    ib_disable: bool = "NCCL_IB_DISABLE", "0" => "1 offers no RDMA devices.";
    hca: Option<String> = "NCCL_IB_HCA", ""
        => "Devices to use, as `name[:port[:rail[:plane]]]`, matched by prefix. A leading `^` excludes; then `=` asks for exact names. Standbys obey it too.";
    gid_index: Option<u8> = "NCCL_IB_GID_INDEX", "" => "The RoCE GID slot. If its address moves, Braid warns and follows the address.";
    roce_version: Option<u8> = "NCCL_IB_ROCE_VERSION_NUM", "", 1..=2 => "Allows only GIDs of this RoCE version. Unset, 2 is preferred.";
    gid_family: Option<Family> = "NCCL_IB_ADDR_FAMILY", "" => "Allows only `AF_INET` or `AF_INET6` GIDs. Unset, IPv4 is preferred.";
    gid_range: Option<Subnet> = "NCCL_IB_ADDR_RANGE", "" => "Allows only GIDs in this CIDR range.";
    routable_gid_index: u8 = "NCCL_IB_ROUTABLE_FLID_GID_INDEX", "1" => "The GID slot used between InfiniBand subnets.";
    subnet_aware: bool = "NCCL_IB_SUBNET_AWARE_ROUTING", "0" => "1 switches to a NIC on the peer's subnet.";
    subnet_prefix_len: u8 = "NCCL_IB_SUBNET_PREFIX_LEN", "24", 1..=32 => "The length of an IPv4 subnet, for that and for pairing ports.";
    timeout: u8 = "NCCL_IB_TIMEOUT", "20", 0..=31 => "The NIC's acknowledgement timeout, 4.096 us x 2^n. Failover does not wait for it.";
    retries: u8 = "NCCL_IB_RETRY_CNT", "7", 0..=7 => "The NIC's retries.";
    pkey_index: u16 = "NCCL_IB_PKEY", "0" => "The partition key's index.";
    service_level: Option<u8> = "NCCL_IB_SL", "", 0..=15 => "The service level; else the communicator's class, else 0. The sender chooses for both ends.";
    traffic_class: Option<u8> = "NCCL_IB_TC", "" => "The RoCE traffic class, chosen likewise.";
    offer_traffic_class: Option<u8> = "NCCL_IB_FIFO_TC", "" => "The class of what the receiver sends: offers, credits and acknowledgements.";
    one_sided_traffic_class: Option<u8> = "NCCL_GIN_IB_TC", "" => "The class of RMA and GIN traffic, in place of `NCCL_IB_TC`.";
    strands_per_port: u8 = "NCCL_IB_QPS_PER_CONNECTION", "1", 1..=128 => "Queue pairs for each port, 128 in all at most. A bond gets at least one for each member.";
    adaptive_routing: Option<bool> = "NCCL_IB_ADAPTIVE_ROUTING", "" => "1 lets data be routed adaptively. Unset, it is on for InfiniBand only.";
    adaptive_threshold: u32 = "NCCL_IB_AR_THRESHOLD", "8192" => "Under adaptive routing, data longer than this travels apart from its completion.";
    use_inline: bool = "NCCL_IB_USE_INLINE", "1" => "0 stops short writes being copied into their work requests. NCCL's default is 0.";
    relaxed_ordering: bool = "NCCL_IB_PCI_RELAXED_ORDERING", "2" => "0 registers memory without relaxed ordering.";
    ece: bool = "NCCL_IB_ECE_ENABLE", "1" => "0 turns off enhanced connection establishment.";
    merge_nics: bool = "NCCL_IB_MERGE_NICS", "1" => "0 declines to fuse devices.";
    merge_vfs: bool = "NCCL_IB_MERGE_VFS", "1" => "0 stops virtual functions counting as one PCI device.";
    pci_order: bool = "NCCL_IB_DEVICE_PCI_ORDER", "1" => "0 numbers devices in the library's order, and not by PCI address.";
    query_port_speed: bool = "NCCL_IB_QUERY_PORT_SPEED", "1" => "0 avoids the newer speed query.";
    data_direct: u8 = "NCCL_IB_DATA_DIRECT", "1", 0..=2 => "0 ignores mlx5's Data Direct path; 2 lists both paths.";
    heed_fatal_events: bool = "NCCL_IB_RETURN_ASYNC_EVENTS", "1" => "0 only logs a fatal device event. Otherwise the device's strands count as lost.";
    warn_rail_local: bool = "NCCL_IB_WARN_RAIL_LOCAL", "0" => "1 notes each connection whose ends use different device numbers.";
    modify_retries: u32 = "NCCL_IB_MQP_RETRY_CNT", "34" => "Retries at set-up of a queue pair's state change that timed out.";
    modify_retry_sleep: Duration = "NCCL_IB_MQP_RETRY_SLEEP_MSEC", "100", 0..=DAY_MS => "The wait before the first of them; the nth waits n times as long.";
    modify_retry_all: bool = "NCCL_IB_MQP_RETRY_ALL", "0" => "1 retries after any error.";
    flush_disable: bool = "NCCL_GDR_FLUSH_DISABLE", "0" => "1 skips the read that flushes device memory.";
    dma_buf: bool = "NCCL_DMABUF_ENABLE", "1" => "0 does not offer dma-buf.";
    verbs_library: Option<String> = "NCCL_IBVERBS_LIB", "" => "The verbs library to try first.";

    interfaces: Option<String> = "NCCL_SOCKET_IFNAME", "" => "Interfaces for set-up and for TCP, with the same `^` and `=`.";
    socket_family: Option<Family> = "NCCL_SOCKET_FAMILY", "" => "`AF_INET` or `AF_INET6`.";
    socket_retries: u32 = "NCCL_SOCKET_RETRY_CNT", "34" => "Retries of a TCP connection that was refused or timed out.";
    socket_retry_sleep: Duration = "NCCL_SOCKET_RETRY_SLEEP_MSEC", "100", 0..=DAY_MS => "The wait before the first of them; the nth waits n times as long.";
    receive_buffer: Option<u32> = "NCCL_SOCKET_RCVBUF", "" => "`SO_RCVBUF`.";
    send_buffer: Option<u32> = "NCCL_SOCKET_SNDBUF", "" => "`SO_SNDBUF`.";
    socket_threads: Option<u8> = "NCCL_SOCKET_NTHREADS", "", 0..=16 => "Times the next, the data sockets of a TCP connection, 64 at most. Braid drives them with no threads. With neither set, a connection starts with one, and grows if its path holds it back.";
    sockets_per_thread: Option<u8> = "NCCL_NSOCKS_PERTHREAD", "", 0..=64 => "See above.";
    smallest_stripe: u32 = "NCCL_SOCKET_MIN_TASKSIZE", "65536", 1..=1 << 30 => "The least that one of several sockets takes of a message.";

    root_address: Option<String> = "NCCL_COMM_ID", "" => "Without `NCCL_SOCKET_IFNAME` or an `ib*` interface, its subnet picks the interface.";
    host_id: Option<String> = "NCCL_HOSTID", "" => "Shown beside the host's name in messages.";
    force_merge: Option<String> = "NCCL_NET_FORCE_MERGE", "" => "If set, Braid also fuses unrelated functions on a root bus.";
    merge_level: Option<String> = "NCCL_NET_MERGE_LEVEL", "" => "Likewise.";
}

settings! { Gin:
    threads: Option<u8> = "BRAID_GIN_THREADS", "", 1..=16
        => "[Progress threads](gin.md#threads) for each GIN connection. Unset, one for every 32 contexts, up to 4 and to a quarter of the CPUs that they may use. The lowest value among the ranks holds.";
    pin: bool = "BRAID_GIN_PIN", "1" => "0 leaves those threads, and their queues, wherever the kernel puts them.";
    spin_micros: u32 = "BRAID_GIN_SPIN_US", "2000"
        => "How long such a thread polls after its last work, before it starts to [nap](gin.md#idle-threads).";
    abort_on_error: bool = "BRAID_ABORT_ON_ERROR", "0" => "";
    kind: Option<u8> = "NCCL_GIN_TYPE", "" => "4 selects Braid's [GIN queues](gin.md), and 2 NCCL's proxy over the RMA plugin.";
    depth: Option<u32> = "NCCL_GIN_PROXY_QUEUE_SIZE", "", 1..=1 << 20
        => "The depth of each GIN queue, rounded up to a power of two. Unset, the application's, [within a budget](gin.md#memory).";
}

settings! { Recording:
    directory: Option<String> = "BRAID_DIR", ""
        => "Where [records](profiler.md#where-it-writes) go. Unset, each job gets a directory under `./braid-records`.";
    level: Level = "BRAID_LEVEL", "operations"
        => "The profiler's first [level](profiler.md#levels): `operations`, `proxy`, `steps` or `all`.";
    kernel_events: bool = "BRAID_KERNEL_EVENTS", "1"
        => "0 does without [kernel events](profiler.md#kernel-events), and so without run times. Give all ranks the same value.";
    limit_mib: u32 = "BRAID_RECORD_MIB", "128", 1..=1 << 20
        => "The most that one library keeps on disk for one process. The oldest records make room.";
    sample_period: Duration = "BRAID_SAMPLE_MS", "1000", 0..=DAY_MS
        => "How often NIC, NVLink and C2C counters are read. 0 never reads them, and never loads NVML.";
    profiler: Option<String> = "NCCL_PROFILER_PLUGIN", ""
        => "If it names Braid, or `BRAID_DIR` is set, the net, RMA and GIN plugins write records too. With any profiler, the net plugin supplies net events.";
    host_alias: Option<String> = "NCCL_HOSTID", "" => "";
}

/// NCCL's variables that have no effect here, by the start of their names, and why.
const NOT_APPLICABLE: &[(&str, &str)] = &[
    ("NCCL_IB_SPLIT_DATA_ON_QPS", "messages are split by measured speed"),
    ("NCCL_IB_OOO_RQ", "a fence counts arrivals, which needs them in order"),
    ("NCCL_IB_PREPOST_RECEIVE_WORK_REQUESTS", "receives are always posted ahead"),
    ("NCCL_IB_RECEIVER_SIDE_MATCHING_SCHEME", "each write always names its buffer"),
    ("NCCL_IB_RESILIENCY_", "failover and recovery are always on, and time themselves"),
    ("NCCL_SOCKET_POLL_TIMEOUT_MSEC", "no call waits on a socket"),
    ("NCCL_SOCKET_INLINE", "a header always shares a write with its data"),
];

/// Every variable that Braid reads.
pub fn names() -> impl Iterator<Item = &'static str> {
    Settings::TABLE.iter().chain(Gin::TABLE).chain(Recording::TABLE).map(|row| row.0)
}

/// A copy of the environment. Take it only in `init`: another thread may be changing it later.
pub fn environment() -> Vec<(String, String)> {
    let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))).collect()
}

impl Gin {
    pub fn from_environment() -> Result<Self, String> {
        let mut reader = Reader { variables: &environment(), warnings: Vec::new(), errors: Vec::new() };
        let gin = Self::read_table(&mut reader);
        reader.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        if reader.errors.is_empty() { Ok(gin) } else { Err(reader.errors.join("; ")) }
    }
}

impl Recording {
    /// Gives the settings and what to warn of. Records must not stop a job, so no value is an error.
    pub fn parse(variables: &[(String, String)]) -> (Self, Vec<String>) {
        let mut reader = Reader { variables, warnings: Vec::new(), errors: Vec::new() };
        let recording = Self::read_table(&mut reader);
        reader.warnings.extend(reader.errors.iter().map(|error| format!("{error}; using its default")));
        (recording, reader.warnings)
    }
}

impl Settings {
    pub fn from_environment() -> Result<Self, String> {
        let (settings, warnings) = Self::parse(&environment())?;
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(settings)
    }

    /// Gives the settings and what to warn of. A bad value is an error for our variables; for NCCL's it is read
    /// as NCCL would where that is possible, and warned of.
    pub fn parse(variables: &[(String, String)]) -> Result<(Self, Vec<String>), String> {
        let mut reader = Reader { variables, warnings: Vec::new(), errors: Vec::new() };
        let settings = Self::read_table(&mut reader);
        for (start, reason) in NOT_APPLICABLE {
            let set = variables.iter().filter(|(name, value)| name.starts_with(start) && !value.is_empty());
            let names = set.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
            if !names.is_empty() {
                reader.warnings.push(format!("ignoring {names}: {reason}"));
            }
        }
        if reader.errors.is_empty() { Ok((settings, reader.warnings)) } else { Err(reader.errors.join("; ")) }
    }

    /// The text of `docs/settings.md`.
    pub fn manual() -> String {
        let rows = |prefix: &str| {
            let row = |&(name, default, meaning): &(&str, &str, &str)| {
                format!("| `{name}` | {} | {meaning} |\n", if default.is_empty() { "unset" } else { default })
            };
            // A variable that both groups read is described once.
            let table = Self::TABLE
                .iter()
                .chain(Gin::TABLE)
                .chain(Recording::TABLE)
                .filter(|(.., meaning)| !meaning.is_empty());
            let rows: String = table.filter(|(name, ..)| name.starts_with(prefix)).map(row).collect();
            format!("| Variable | Default | Meaning |\n|---|---|---|\n{rows}")
        };
        let ignored = |&(start, reason): &(&str, &str)| {
            format!("| `{start}{}` | {reason} |\n", if start.ends_with('_') { "*" } else { "" })
        };
        format!(
            "# Settings\n\n\
             <!-- Generated from the table in engine/settings; its test says how to update this page. -->\n\n\
             Braid reads the environment once, when NCCL initialises it. An empty value counts as unset.\n\n\
             ## Braid's own\n\n\
             Letter case, surrounding spaces and quotes do not matter. A bad value is an error, except that one for\n\
             the records gets a warning and the default.\n\n{}\n\
             ## NCCL's, which keep their meaning\n\n\
             Numbers are read as NCCL reads them, so `0x60` is valid, and a negative one means unset. A value out of\n\
             range gets a warning, and the nearest valid one is used.\n\n{}\n\
             ## NCCL's, which cannot apply\n\n\
             If one is set, a warning names it once.\n\n\
             | Variable | Why |\n|---|---|\n{}",
            rows("BRAID_"),
            rows("NCCL_"),
            NOT_APPLICABLE.iter().map(ignored).collect::<String>(),
        )
    }
}
