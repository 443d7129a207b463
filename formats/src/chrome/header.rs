//! What Kineto writes beside the events, before or after them.

use crate::Facts;
use crate::json::Node;
use crate::recording::Device;

pub const HEADER_KEYS: [&str; 9] = [
    "distributedInfo",
    "deviceProperties",
    "baseTimeNanoseconds",
    "host_name",
    "cupti_version",
    "cuda_runtime_version",
    "cuda_driver_version",
    "roctracer_version",
    "hip_runtime_version",
];

pub fn add(facts: &mut Facts, key: &str, value: Node<'_>) {
    match key {
        "distributedInfo" => add_distribution(facts, value),
        "deviceProperties" => value.items().for_each(|device| add_device(facts, device)),
        "baseTimeNanoseconds" => facts.base_ns = value.int().unwrap_or(0).max(0),
        "host_name" => facts.host = value.text().map(Into::into),
        _ => add_version(facts, key, value),
    }
}

fn add_version(facts: &mut Facts, key: &str, value: Node<'_>) {
    facts
        .versions
        .extend(value.text().map(|version| (key.trim_end_matches("_version").into(), version.into())));
}

fn add_distribution(facts: &mut Facts, info: Node<'_>) {
    facts.rank = info.get("rank").int().filter(|&rank| rank >= 0).map(|rank| (rank, "distributedInfo"));
    facts.world_size = info.get("world_size").int().filter(|&size| size > 0);
    add_version(facts, "nccl_version", info.get("nccl_version"));
    for config in info.get("pg_config").items() {
        let Some(comm) = config.get("pg_name").text() else { continue };
        let group = facts.groups.entry(comm.into()).or_default();
        group.describe(config.get("pg_desc").text().as_deref(), config.get("pg_size").int());
        group.list_members(&String::from_utf8_lossy(config.get("ranks").raw()));
        group.backend =
            config.get("backend_config").text().and_then(|config| Some(config.rsplit(':').next()?.into()));
    }
}

fn add_device(facts: &mut Facts, properties: Node<'_>) {
    let Some(index) = properties.get("id").int() else { return };
    let is_amd = properties.get("maxSharedMemoryPerMultiProcessor").exists()
        || properties.get("warpSize").int() == Some(64);
    facts.vendor = Some(if is_amd { "amd" } else { "nvidia" });
    let capability =
        properties.get("computeMajor").int::<i32>().zip(properties.get("computeMinor").int::<i32>());
    let device = Device {
        name: properties.get("name").text().map(Into::into),
        memory_bytes: properties.get("totalGlobalMem").int(),
        architecture: capability.filter(|_| !is_amd).map(|(major, minor)| format!("sm_{major}{minor}")),
        compute_units: properties.get("numSms").int(),
        ..Device::default()
    };
    facts.devices.insert(index, device);
}
