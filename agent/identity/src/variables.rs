//! The environment variables that gputrace reads and records. No others are kept.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::Serialize;

/// Those that can change a process's placement.
#[rustfmt::skip]
const RANK_VARIABLES: &[&str] = &[
    "CROSS_RANK", "DEVICE_ID", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "FLUX_TASK_RANK", "GPUTRACE_RANK",
    "GROUP_RANK", "HOROVOD_CROSS_RANK", "HOROVOD_LOCAL_RANK", "HOROVOD_RANK", "HOROVOD_SIZE",
    "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "LOCAL_RANK", "MPI_LOCALRANKID",
    "MS_NODE_ID", "MS_ROLE", "MS_WORKER_NUM", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE", "NODE_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE", "PADDLE_GLOBAL_RANK", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_RANK",
    "PADDLE_RANK_IN_NODE", "PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ID", "PALS_LOCAL_RANKID", "PALS_NODEID",
    "PALS_RANKID", "PMIX_RANK", "PMI_RANK", "PMI_SIZE", "RANK", "RANK_ID", "RANK_SIZE", "SLURM_LOCALID",
    "SLURM_NODEID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "TF_CONFIG", "WORLD_SIZE",
];

#[rustfmt::skip]
const OTHER_VARIABLES: &[&str] = &[
    "ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "FLUX_JOB_ID", "GPUTRACE_JOB", "GPUTRACE_RUN_JOB",
    "HIP_VISIBLE_DEVICES",
    "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT", "HOSTNAME", "I_MPI_HYDRA_UUID",
    "JAX_COORDINATOR_ADDRESS", "JOBSET_NAME", "JOB_COMPLETION_INDEX", "K8S_NODE_NAME",
    "KUBERNETES_SERVICE_HOST", "LOCAL_WORLD_SIZE", "LOGNAME", "LSB_JOBID", "LWS_LEADER_ADDRESS",
    "LWS_WORKER_INDEX", "MASTER_ADDR", "MASTER_PORT", "MPIRUN_ID", "MPISPAWN_MPIRUN_HOSTIP", "MS_SCHED_HOST",
    "MS_SCHED_PORT", "MY_NODE_NAME", "MY_POD_NAME", "MY_POD_NAMESPACE", "NODE_NAME", "OMPI_MCA_orte_hnp_uri",
    "PADDLE_JOB_ID", "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS", "PALS_APID", "PBS_JOBID", "PET_NODE_RANK",
    "PMIX_NAMESPACE", "POD_NAME", "POD_NAMESPACE", "RANK_TABLE_FILE", "RAY_JOB_ID", "ROCR_VISIBLE_DEVICES",
    "SLURMD_NODENAME", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_CLUSTER_NAME", "SLURM_JOB_ID",
    "SLURM_JOB_NAME", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SM_CURRENT_HOST_RANK",
    "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_RUN_ID", "TRAINING_JOB_NAME", "USER", "VC_TASK_INDEX",
    "VK_TASK_INDEX",
];

/// Host lists grow with the job, so only their start is recorded.
const RECORDED_VALUE_CHARS: usize = 128;

fn find(list: &[&str], name: &[u8]) -> bool {
    list.binary_search_by(|listed| listed.as_bytes().cmp(name)).is_ok()
}

fn is_volcano_hosts(name: &[u8]) -> bool {
    name.starts_with(b"VC_") && name.ends_with(b"_HOSTS")
}

fn is_listed(name: &[u8]) -> bool {
    find(RANK_VARIABLES, name) || find(OTHER_VARIABLES, name) || is_volcano_hosts(name)
}

fn split(entry: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = entry.iter().position(|&byte| byte == b'=')?;
    Some((&entry[..at], &entry[at + 1..]))
}

/// Visits the process's environment. It takes no lock and does not allocate, so it works in a forked
/// child, and it avoids `getenv`, which some programs (bash) replace.
pub fn for_each_variable(mut visit: impl FnMut(&[u8], &[u8])) {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    // SAFETY: `environ` is null or a null-terminated array of C strings. Like `getenv`, this races
    // with `setenv`, so it is called from the application's threads and never in the background.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            if let Some((name, value)) = split(CStr::from_ptr(*entry).to_bytes()) {
                visit(name, value);
            }
            entry = entry.add(1);
        }
    }
}

/// A number that changes when the rank variables do.
pub fn rank_fingerprint() -> u64 {
    let mut sum = 0u64;
    for_each_variable(|name, value| {
        if find(RANK_VARIABLES, name) {
            let mut hasher = DefaultHasher::new();
            (name, value).hash(&mut hasher);
            sum = sum.wrapping_add(hasher.finish());
        }
    });
    sum
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn capture() -> Self {
        let mut variables = Self::default();
        for_each_variable(|name, value| variables.insert(name, value));
        variables
    }

    /// From the NUL-separated form of `/proc/PID/environ`.
    pub(crate) fn parse(block: &[u8]) -> Self {
        block.split(|&byte| byte == 0).filter_map(split).collect()
    }

    fn insert(&mut self, name: &[u8], value: &[u8]) {
        let value = value.trim_ascii();
        if is_listed(name) && !value.is_empty() {
            self.0.insert(String::from_utf8_lossy(name).into(), String::from_utf8_lossy(value).into());
        }
    }

    /// The trimmed value; an empty one counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        assert!(is_listed(name.as_bytes()), "{name} is read but not listed");
        self.0.get(name).map(String::as_str)
    }

    pub(crate) fn first(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name))
    }

    pub(crate) fn number(&self, names: &[&str]) -> Option<i32> {
        names.iter().find_map(|name| number(self.get(name)?))
    }

    pub(crate) fn volcano_hosts(&self) -> Option<&str> {
        self.0.iter().find(|(name, _)| is_volcano_hosts(name.as_bytes())).map(|(_, hosts)| hosts.as_str())
    }

    /// The form that is kept with the process.
    pub fn recorded(&self) -> Self {
        let cut = |value: &str| value.chars().take(RECORDED_VALUE_CHARS).collect();
        Self(self.0.iter().take(64).map(|(name, value)| (name.clone(), cut(value))).collect())
    }
}

impl<N: AsRef<[u8]>, V: AsRef<[u8]>> FromIterator<(N, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut variables = Self::default();
        pairs.into_iter().for_each(|(name, value)| variables.insert(name.as_ref(), value.as_ref()));
        variables
    }
}

/// Plain decimal only: negative, malformed and overflowing values mean "absent".
pub(crate) fn number(text: &str) -> Option<i32> {
    let text = text.trim();
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

#[test]
fn lists_are_sorted_for_searching() {
    assert!(RANK_VARIABLES.is_sorted() && OTHER_VARIABLES.is_sorted());
}
