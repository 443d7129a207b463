//! Where a process runs and for whom, Kubernetes names included.

use std::fs;

use serde::{Deserialize, Serialize};

use crate::Variables;

const NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub node: String,
    pub pod: Option<String>,
    pub namespace: Option<String>,
    pub user: String,
    pub uid: u32,
    pub boot_id: String,
}

fn read_line(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// From `/etc/passwd` alone: `getpwuid` may load modules and ask a directory server.
fn user_name(uid: u32) -> Option<String> {
    let uid = uid.to_string();
    let passwd = fs::read_to_string("/etc/passwd").ok()?;
    let line = passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid))?;
    line.split(':').next().map(Into::into)
}

impl Host {
    pub fn boot_id() -> String {
        read_line("/proc/sys/kernel/random/boot_id").unwrap_or_default()
    }

    pub fn current(variables: &Variables) -> Self {
        let first =
            |names: &[&str]| variables.first(names).map(|value| value.chars().take(253).collect::<String>());
        let in_pod = variables.get("KUBERNETES_SERVICE_HOST").is_some();
        // Elsewhere HOSTNAME is often stale: Slurm and MPI copy it from the submitting host.
        let name = first(&["HOSTNAME"]).filter(|_| in_pod).or_else(|| read_line("/proc/sys/kernel/hostname"));
        let name = name.unwrap_or_default();
        // SAFETY: `geteuid` has no preconditions.
        let uid = unsafe { libc::geteuid() };
        Self {
            node: first(&["NODE_NAME", "K8S_NODE_NAME", "MY_NODE_NAME", "SLURMD_NODENAME"])
                .unwrap_or(name.clone()),
            pod: first(&["POD_NAME", "MY_POD_NAME"]).or(in_pod.then(|| name.clone())),
            namespace: first(&["POD_NAMESPACE", "MY_POD_NAMESPACE"])
                .or_else(|| in_pod.then(|| read_line(NAMESPACE_FILE))?),
            user: first(&["USER", "LOGNAME"]).or_else(|| user_name(uid)).unwrap_or(uid.to_string()),
            uid,
            boot_id: Self::boot_id(),
            name,
        }
    }
}
