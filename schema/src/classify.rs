//! Vendor-neutral meanings of kernel and operation names.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Category {
    Compute,
    Communication,
}

impl Category {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Compute => "compute",
            Self::Communication => "communication",
        }
    }
}

const COMMUNICATION_PREFIXES: [&str; 6] = ["nccl", "rccl", "hccl", "hcom_", "msccl", "nvshmem"];
const COMMUNICATION_PARTS: [&str; 6] =
    ["cross_device_reduce", "deep_ep::", "all_reduce", "allreduce", "all_gather", "reduce_scatter"];

/// Classes a demangled kernel name. Only the function's own name counts: a compute kernel's template
/// arguments may mention anything.
pub fn kernel_category(name: &str) -> Category {
    let name = name.strip_prefix("void ").unwrap_or(name).replace("(anonymous namespace)::", "");
    let function = name.split(['<', '(']).next().unwrap_or_default().to_ascii_lowercase();
    // Inductor names a fused compute kernel after its neighbours in the graph, collectives included.
    let communicates = !function.starts_with("triton_")
        && (COMMUNICATION_PREFIXES.iter().any(|prefix| function.starts_with(prefix))
            || COMMUNICATION_PARTS.iter().any(|part| function.contains(part)));
    if communicates { Category::Communication } else { Category::Compute }
}

const BACKENDS: [&str; 9] = ["gloo", "nccl", "nccl2", "rccl", "hccl", "xccl", "mpi", "ucc", "oneccl"];

/// Spellings without underscores, longest first where one starts another.
const OPERATIONS: [(&str, &str); 13] = [
    ("allreducebarrier", "barrier"),
    ("sparseallreduce", "all_reduce"),
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("alltoall", "all_to_all"),
    ("reducescatter", "reduce_scatter"),
    ("reduce", "reduce"),
    ("broadcast", "broadcast"),
    ("barrier", "barrier"),
    ("gather", "gather"),
    ("scatter", "scatter"),
    ("send", "send"),
    ("recv", "recv"),
];

/// The backend and operation in a PyTorch range name such as `nccl:_all_gather_base`. An operation
/// that is not known keeps its spelling.
pub fn collective(range: &str) -> Option<(&str, &str)> {
    let (backend, spelling) = range.split_once(':')?;
    if !BACKENDS.contains(&backend) || !spelling.starts_with(|c: char| c == '_' || c.is_ascii_alphabetic()) {
        return None;
    }
    let starts_with = |known: &str| {
        let mut letters = spelling.bytes().filter(|&byte| byte != b'_');
        known.bytes().all(|byte| letters.next() == Some(byte))
    };
    let known = OPERATIONS.iter().find(|(known, _)| starts_with(known));
    Some((backend, known.map_or(spelling, |(_, op)| op)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_classed_by_their_own_name() {
        for name in [
            "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
            "void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*)",
            "void deep_ep::intranode::dispatch<8, 768>(int4*)",
            "void (anonymous namespace)::multimem_all_reduce_kernel<float>(float*)",
        ] {
            assert_eq!(kernel_category(name), Category::Communication, "{name}");
        }
        for name in [
            "void at::native::reduce_kernel<512, 1>(at::native::ReduceOp<float>)",
            "void gemm<allreduce_epilogue>(ncclComm*)",
            "triton_poi_fused_add_all_reduce_0",
            "",
        ] {
            assert_eq!(kernel_category(name), Category::Compute, "{name}");
        }
    }

    #[test]
    fn operations_get_one_spelling() {
        for (range, op) in [
            ("gloo:all_reduce", "all_reduce"),
            ("nccl:allreduce_coalesced", "all_reduce"),
            ("nccl:_all_gather_base", "all_gather"),
            ("nccl:_reduce_scatter_base", "reduce_scatter"),
            ("nccl:reduce", "reduce"),
            ("nccl:all_reduce_barrier", "barrier"),
            ("nccl:send 0->1", "send"),
            ("gloo:recvAnySource", "recv"),
            ("nccl:coalesced", "coalesced"),
        ] {
            assert_eq!(collective(range).map(|(_, op)| op), Some(op), "{range}");
        }
        for range in ["epoch:3", "nccl: my note", "gloo:", "all_reduce", "mpi::init"] {
            assert_eq!(collective(range), None, "{range}");
        }
    }
}
