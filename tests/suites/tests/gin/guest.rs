//! One boot of a guest with two NUMA nodes: where hwloc finds threads and queues, and GIN on Soft-RoCE.

use std::ffi::{c_int, c_void};
use std::process::Command;
use std::ptr::null_mut;

use braid_rig::lab::{Guest, network};
use braid_rig::nccl::Job;
use braid_rig::{packages, process};
use braid_suites::Process;
use braid_suites::gin::{self, Route, SMALL, exchange, progress_threads};
use serde::{Deserialize, Serialize};

/// CPUs 0 and 1 are on node 0. CPUs 2 and 3, and the NIC, are on node 1. The NIC has no cable.
const TWO_NODES: &str = "-object memory-backend-ram,id=m0,size=1G -object memory-backend-ram,id=m1,size=1G \
    -numa node,nodeid=0,cpus=0-1,memdev=m0 -numa node,nodeid=1,cpus=2-3,memdev=m1 \
    -device pxb-pcie,id=pxb,bus_nr=128,numa_node=1,bus=pcie.0 -device pcie-root-port,id=rp,bus=pxb,chassis=1 \
    -device virtio-net-pci,bus=rp,romfile=";

#[derive(Serialize, Deserialize)]
struct Case {
    /// A system call that fails, as under a container's filter.
    forbidden: Option<i64>,
    /// Where threads and queues must be, as hwloc lists them.
    cpus: String,
    node: String,
    logged: String,
}

fn run(words: &str) -> String {
    let mut words = words.split_whitespace();
    process::output(Command::new(words.next().unwrap()).args(words)).unwrap().trim().to_owned()
}

/// The kernel cannot register memory that the CPU may not touch.
fn job_on_soft_roce(route: Route) -> Job {
    let job = route.job(2, "rdma").steps("init gin destroy");
    job.envs([("SIM_DEVICE_READABLE", "1"), ("SIM_CONTEXTS", "1")])
}

#[test]
fn f29_threads_and_queues_land_on_the_nics_node_and_soft_roce_carries_every_operation() {
    job_on_soft_roce(Route::Queues).command().unwrap();
    packages::ensure(&["hwloc-nox"]).unwrap();
    let guest = Guest::new().cpus(4).qemu_arguments(TWO_NODES.split_whitespace());
    gin::process("rdma").run_in(&guest, (), |(), _| {
        run("modprobe virtio_net");
        network::ip("addr add 10.2.0.1/24 dev eth0").and(network::ip("link set eth0 up")).unwrap();
        run("rdma link add rxe0 type rxe netdev eth0");
        let [near, node] = ["pu", "numa"]
            .map(|kind| run(&format!("hwloc-calc --physical-output --intersect {kind} os=eth0")));
        assert_eq!((&*near, &*node), ("2,3", "1"), "the guest is not as it was described");
        let case = |forbidden, cpus: &str, node: &str, logged: &str| Case {
            forbidden,
            cpus: cpus.into(),
            node: node.into(),
            logged: logged.into(),
        };
        let on = |allowed| Process::new().under(["taskset", "--cpu-list", allowed]);
        let over_tcp = on("0-3").envs([("BRAID_TRANSPORT", "tcp"), ("NCCL_SOCKET_IFNAME", "eth0")]);
        over_tcp.run(case(None, &near, &node, "on CPUs 2-3 of NUMA node 1"), lands);
        on("0-3").run(case(None, &near, &node, "on CPUs 2-3 of NUMA node 1"), lands);
        on("0,3").run(case(Some(libc::SYS_mbind), "3", &node, "on CPUs 3 of NUMA node 1"), lands);
        on("0-1")
            .run(case(None, "0", "0", "the NIC's node 1 has CPUs 2-3, and the process may use 0-1"), lands);
        on("0-3").env("BRAID_GIN_PIN", "0").run(case(None, "0", "0", "not pinned (BRAID_GIN_PIN=0)"), lands);
        on("0-3").run(case(Some(libc::SYS_sched_setaffinity), "0", &node, "and stays where it is"), lands);
        run("rdma link delete rxe0");
        let rails = network::rails(1).unwrap();
        for route in crate::BOTH_ROUTES {
            let before = rails[0].wire.carried().unwrap();
            route.assert_taken(&job_on_soft_roce(route).over(&rails).run().unwrap());
            assert!(rails[0].wire.carried().unwrap() - before > 256 << 10);
        }
    });
}

/// Contexts are made on CPU 0, as by a framework's pinned thread, so nothing lands on node 1 by chance.
fn lands(case: Case, _: &mut braid_suites::Channel) {
    let (loaded, hwloc) = (gin::load(), Hwloc::load());
    let body = || {
        hwloc.bind_this_thread_to_cpu_0();
        case.forbidden.into_iter().for_each(forbid);
        let ranks = loaded.ranks(2);
        let mut kernels = loaded.kernels(&ranks, SMALL);
        exchange(&ranks, &mut kernels);
        let cpus: Vec<_> = progress_threads().into_iter().map(|thread| hwloc.cpus_of(thread)).collect();
        let nodes: Vec<_> = kernels.iter().map(|kernel| hwloc.nodes_of(kernel.queues(1))).collect();
        println!("threads on {cpus:?}, queues on {nodes:?}");
        assert_eq!((cpus, nodes), (vec![case.cpus.clone(); 2], vec![case.node.clone(); 2]));
        assert!(loaded.log().contains(&case.logged));
    };
    loaded.together([()], |()| body());
}

/// Makes a system call fail for this thread and those that it starts.
fn forbid(call: i64) {
    let step = |code: u32, skip, k| libc::sock_filter { code: code.try_into().unwrap(), jt: 0, jf: skip, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, call.try_into().unwrap()),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned()),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    // SAFETY: the program is as long as it says.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }, 0);
}

struct Hwloc {
    library: usize,
    topology: usize,
}

/// Calls one of hwloc's functions.
macro_rules! hwloc {
    ($self:ident.$name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: the types are those in `hwloc.h`, and the pointers are hwloc's own or to locals.
        unsafe {
            let function = libc::dlsym($self.library as *mut c_void, $name.as_ptr());
            assert!(!function.is_null());
            std::mem::transmute::<*mut c_void, extern "C" fn($($type),*) -> $result>(function)($($argument),*)
        }
    };
}

impl Hwloc {
    fn load() -> Self {
        // SAFETY: the name is a C string.
        let library = unsafe { libc::dlopen(c"libhwloc.so.15".as_ptr(), libc::RTLD_NOW) };
        assert_ne!(library, null_mut());
        let mut this = Self { library: library as usize, topology: 0 };
        assert_eq!(hwloc!(this.c"hwloc_topology_init"(&raw mut this.topology => *mut usize) -> c_int), 0);
        assert_eq!(hwloc!(this.c"hwloc_topology_load"(this.topology => usize) -> c_int), 0);
        this
    }

    /// The members of the set that `call` is given, afterwards.
    fn list(&self, call: impl FnOnce(usize) -> c_int) -> String {
        let set = hwloc!(self.c"hwloc_bitmap_alloc"() -> usize);
        assert_eq!(call(set), 0);
        let has = |&index: &u32| hwloc!(self.c"hwloc_bitmap_isset"(set => usize, index => u32) -> c_int) != 0;
        (0..64).filter(has).map(|index| index.to_string()).collect::<Vec<_>>().join(",")
    }

    fn bind_this_thread_to_cpu_0(&self) {
        const THREAD: c_int = 2;
        self.list(|set| {
            hwloc!(self.c"hwloc_bitmap_only"(set => usize, 0 => u32) -> c_int);
            hwloc!(self.c"hwloc_set_cpubind"(self.topology => usize, set => usize, THREAD => c_int) -> c_int)
        });
    }

    fn cpus_of(&self, thread: u32) -> String {
        self.list(|set| {
            hwloc!(self.c"hwloc_linux_get_tid_cpubind"(self.topology => usize, thread => u32, set => usize) -> c_int)
        })
    }

    fn nodes_of(&self, (address, len): (usize, usize)) -> String {
        const BY_NODE: c_int = 32;
        self.list(|set| {
            hwloc!(self.c"hwloc_get_area_memlocation"(
                self.topology => usize, address => usize, len => usize, set => usize, BY_NODE => c_int
            ) -> c_int)
        })
    }
}
