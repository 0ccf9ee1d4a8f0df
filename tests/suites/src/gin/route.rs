//! The ways from a kernel to Braid under stock NCCL.

use braid_rig::nccl::{Job, Outcome};

use crate::rma::{RDMA, TCP, payload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The GIN plugin's own queues and threads.
    Queues,
    /// NCCL's proxy over the RMA plugin.
    Proxy,
    /// NCCL 2.30.4's proxy over the GIN plugin's v13 table.
    Table13,
}

impl Route {
    /// A job of one rank on each node, with Braid as its network too.
    pub fn job(self, nodes: usize, transport: &str) -> Job {
        let job = Job::on_braid(nodes, 1).env("BRAID_TRANSPORT", transport);
        match self {
            Self::Queues => {
                job.envs([("NCCL_GIN_PLUGIN", "braid"), ("NCCL_GIN_TYPE", "4"), ("NCCL_RMA_PLUGIN", "braid")])
            }
            Self::Proxy => job.envs([("NCCL_GIN_TYPE", "2"), ("NCCL_RMA_PLUGIN", "braid")]),
            Self::Table13 => job.version("2.30.4").env("NCCL_GIN_PLUGIN", "braid"),
        }
    }

    /// Panics unless every rank's kernels took this route, and Braid's lanes carried their bytes.
    #[track_caller]
    pub fn assert_taken(self, outcome: &Outcome) {
        if self == Self::Queues {
            outcome.assert_all_logged("gin: reported=4 backend=2");
            // NCCL also makes contexts for its own kernels, which stay unused.
            let were_used = |line: &str| line.contains("Braid: GIN queues closed") && !line.ends_with("=0");
            assert!(outcome.logs.iter().all(|log| log.lines().any(were_used)), "{outcome}");
        } else {
            outcome.assert_all_logged("gin: reported=2 backend=2").assert_none_logged("GIN queues on");
        }
        let carried = |line: &str| payload(line, RDMA) + payload(line, TCP) > 0;
        assert!(outcome.logs.iter().any(|log| log.lines().any(carried)), "{outcome}");
    }
}
