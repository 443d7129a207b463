//! Nsight Systems' SQLite export. One file may hold many processes.

mod database;

use std::collections::BTreeMap;

use database::{Cells, Database};
use foldhash::HashMap;
use gputrace_schema::{CallRow, CopyRow, KernelRow, MemoryRow, RangeRow, flags};

use crate::input::PlainFile;
use crate::recording::{Device, cut};
use crate::{Error, Format, Recording, Result};

/// Every table of device work begins with these.
const WORK: &str = "start end globalPid deviceId streamId correlationId graphId";
const MARK: i32 = 34;
const RANGES: [i32; 2] = [59, 60];
const DOMAIN_NAME: i32 = 75;
/// Innermost launcher first.
const RANK_VARIABLES: [&str; 4] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];

/// A global id holds the thread in its low 24 bits, and the process in the next 24.
fn thread_of(global: i64) -> i64 {
    global & 0xff_ffff
}

#[derive(Default)]
struct Processes(BTreeMap<i64, Recording>);

impl Processes {
    fn of(&mut self, global: Option<i64>) -> Result<&mut Recording> {
        crate::check_processes(self.0.len())?;
        Ok(self.0.entry(global.unwrap_or(0) >> 24).or_insert_with(|| Recording::new(Format::Nsight)))
    }
}

fn times(cells: &Cells<'_>) -> (Option<i64>, Option<i64>) {
    let (start_ns, end_ns) = (cells.int::<i64>(0), cells.int::<i64>(1));
    (start_ns, start_ns.zip(end_ns).and_then(|(start_ns, end_ns)| end_ns.checked_sub(start_ns)))
}

fn kernel<'a>(cells: &Cells<'_>, name: &'a str) -> KernelRow<'a> {
    let ((start_ns, duration_ns), graph) = (times(cells), cells.int(6).filter(|&graph| graph != 0));
    let (device, stream, correlation) = (cells.int(3), cells.int(4), cells.int(5));
    KernelRow { start_ns, duration_ns, name, device, stream, correlation, graph, ..KernelRow::default() }
}

fn copy(cells: &Cells<'_>, kind: &'static str) -> CopyRow<'static> {
    let KernelRow { start_ns, duration_ns, device, stream, correlation, graph, .. } = kernel(cells, "");
    CopyRow {
        start_ns,
        duration_ns,
        kind,
        bytes: cells.int(7),
        device,
        stream,
        correlation,
        graph,
        ..CopyRow::default()
    }
}

pub fn read(file: &PlainFile) -> Result<Vec<Recording>> {
    let mut database = Database::open(file.path())?;
    if !database.has("CUPTI_ACTIVITY_KIND_") && !database.has("NVTX_EVENTS") {
        return Err(Error::OtherKind(match database.has("rocpd_") {
            true => "a rocpd database: run rocprofv3 with `--output-format json`".into(),
            false => "an SQLite database, but no Nsight Systems export with CUDA or NVTX events".into(),
        }));
    }
    let mut strings = HashMap::<i64, String>::default();
    database.for_each("StringIds", "id value", |cells| {
        strings.extend(cells.int(0).zip(cells.text(1).map(Into::into)));
        Ok(())
    })?;
    let string = |id: Option<i64>| strings.get(&id?).map(String::as_str);
    let mut processes = Processes::default();
    read_cuda(&mut database, &string, &mut processes)?;
    read_nvtx(&mut database, &string, &mut processes)?;
    if processes.0.is_empty() {
        processes.of(None)?;
    }
    describe(&mut database, &mut processes)?;
    Ok(processes.0.into_values().collect())
}

type Strings<'a> = dyn Fn(Option<i64>) -> Option<&'a str> + 'a;

fn read_cuda(database: &mut Database, string: &Strings<'_>, processes: &mut Processes) -> Result<()> {
    let shape =
        "gridX gridY gridZ blockX blockY blockZ registersPerThread staticSharedMemory dynamicSharedMemory";
    database.for_each(
        "CUPTI_ACTIVITY_KIND_KERNEL",
        &format!("{WORK} {shape} demangledName shortName"),
        |cells| {
            let row = KernelRow {
                grid_x: cells.int(7),
                grid_y: cells.int(8),
                grid_z: cells.int(9),
                block_x: cells.int(10),
                block_y: cells.int(11),
                block_z: cells.int(12),
                registers: cells.int(13),
                shared_bytes: cells
                    .int(14)
                    .zip(cells.int(15))
                    .and_then(|(fixed, dynamic)| i32::checked_add(fixed, dynamic)),
                ..kernel(cells, string(cells.int(16)).or(string(cells.int(17))).unwrap_or("(unknown)"))
            };
            processes.of(cells.int(2))?.kernel(row, None)
        },
    )?;
    database.for_each("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", WORK, |cells| {
        processes.of(cells.int(2))?.kernel(kernel(cells, "(graph)"), None)
    })?;
    database.for_each("CUPTI_ACTIVITY_KIND_MEMSET", &format!("{WORK} bytes"), |cells| {
        processes.of(cells.int(2))?.copy(copy(cells, "fill"))
    })?;
    database.for_each(
        "CUPTI_ACTIVITY_KIND_MEMCPY",
        &format!("{WORK} bytes copyKind srcDeviceId dstDeviceId"),
        |cells| {
            // By the export's own `ENUM_CUDA_MEMCPY_OPER`.
            let kind = match cells.int(8) {
                Some(1 | 3 | 11) => "host_to_device",
                Some(2 | 4 | 12) => "device_to_host",
                Some(5..=8 | 13) => "device_to_device",
                Some(9) => "host_to_host",
                Some(10) => "peer",
                _ => "unknown",
            };
            let row = copy(cells, kind);
            let peer_device = [9, 10]
                .into_iter()
                .filter_map(|at| cells.int(at))
                .find(|&end| kind == "peer" && Some(end) != row.device);
            processes.of(cells.int(2))?.copy(CopyRow { peer_device, ..row })
        },
    )?;
    database.for_each(
        "CUPTI_ACTIVITY_KIND_RUNTIME",
        "start end globalTid correlationId nameId returnValue",
        |cells| {
            let (name, (start_ns, duration_ns)) = (string(cells.int(4)).unwrap_or("(unknown)"), times(cells));
            let name = name
                .rsplit_once("_v")
                .filter(|(_, version)| version.parse::<u32>().is_ok())
                .map_or(name, |(name, _)| name);
            let (thread, correlation, result) = (cells.int(2).map(thread_of), cells.int(3), cells.int(5));
            processes.of(cells.int(2))?.call(CallRow {
                start_ns,
                duration_ns,
                name,
                thread,
                correlation,
                result,
                ..CallRow::default()
            })
        },
    )?;
    let usage = "start globalPid deviceId address bytes memoryOperationType correlationId memKind";
    database.for_each("CUDA_GPU_MEMORY_USAGE_EVENTS", usage, |cells| {
        processes.of(cells.int(1))?.memory(MemoryRow {
            time_ns: cells.int(0).unwrap_or(0),
            action: if cells.int(5) == Some(1) { "free" } else { "alloc" },
            allocator: "cuda",
            space: Some(if matches!(cells.int(7), Some(0 | 1)) { "host" } else { "device" }),
            device: cells.int(2),
            address: cells.int(3),
            bytes: cells.int(4).filter(|&bytes| bytes >= 0),
            correlation: cells.int(6),
            ..MemoryRow::default()
        })
    })
}

fn read_nvtx(database: &mut Database, string: &Strings<'_>, processes: &mut Processes) -> Result<()> {
    let mut domains = HashMap::<(i64, i64), String>::default();
    database.for_each("NVTX_EVENTS", "start end globalTid eventType text textId domainId", |cells| {
        let (text, global, kind) = (cells.text(4), cells.int::<i64>(2), cells.int(3).unwrap_or(0));
        let (text, domain) = (
            text.as_deref().or(string(cells.int(5))).unwrap_or_default(),
            global.map(|id| id >> 24).zip(cells.int(6)),
        );
        if kind == DOMAIN_NAME {
            domains.extend(domain.map(|domain| (domain, text.into())));
        }
        if kind != MARK && !RANGES.contains(&kind) {
            return Ok(());
        }
        // PyTorch's `emit_nvtx` appends numbers that would make every operator's name its own.
        let numbers = text
            .contains(", op_id = ")
            .then(|| [", seq = ", ", op_id = "].iter().filter_map(|key| text.find(key)).min())
            .flatten();
        let (name, numbers) = text.split_at(numbers.unwrap_or(text.len()));
        let (start_ns, duration_ns) = times(cells);
        processes.of(global)?.range(RangeRow {
            start_ns,
            duration_ns: if kind == MARK { Some(0) } else { duration_ns },
            name,
            kind: match kind {
                MARK => "mark",
                _ if !numbers.is_empty() && name.contains("::") => "op",
                _ => "user",
            },
            thread: global.map(thread_of),
            source: Some("nvtx"),
            domain: domain.and_then(|domain| domains.get(&domain)).map(String::as_str),
            flags: if kind != MARK && duration_ns.is_none() { flags::UNFINISHED } else { 0 },
            attrs: numbers
                .get(2..)
                .map(|numbers| serde_json::json!({"detail": cut(numbers)}).to_string())
                .as_deref(),
            ..RangeRow::default()
        })
    })
}

fn describe(database: &mut Database, processes: &mut Processes) -> Result<()> {
    let (mut base_ns, mut host, mut rank, mut gpus, mut visible) =
        (0, None, None, BTreeMap::new(), BTreeMap::new());
    database.for_each("TARGET_INFO_SESSION_START_TIME", "utcEpochNs", |cells| {
        base_ns = cells.int(0).unwrap_or(0).max(0);
        Ok(())
    })?;
    database.for_each("TARGET_INFO_SYSTEM_ENV", "name value", |cells| {
        match (cells.text(0).as_deref(), cells.text(1)) {
            (Some("Hostname"), name) => host = name.map(String::from),
            (Some("DeviceEnvironment"), Some(list)) => {
                let value = |name: &str| {
                    list.split(';').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
                };
                rank = RANK_VARIABLES.into_iter().find_map(value).filter(|&rank: &i32| rank >= 0);
            }
            _ => {}
        }
        Ok(())
    })?;
    database.for_each(
        "TARGET_INFO_GPU",
        "id name uuid totalMemory computeMajor computeMinor smCount busLocation",
        |cells| {
            let device = Device {
                name: cells.text(1).map(Into::into),
                uuid: cells.text(2).map(|uuid| format!("GPU-{}", uuid.trim_start_matches("GPU-"))),
                memory_bytes: cells.int(3),
                architecture: cells
                    .int::<i32>(4)
                    .zip(cells.int::<i32>(5))
                    .map(|(major, minor)| format!("sm_{major}{minor}")),
                compute_units: cells.int(6),
                pci_bus_id: cells.text(7).map(Into::into),
            };
            gpus.extend(cells.int::<i64>(0).map(|id| (id, device)));
            Ok(())
        },
    )?;
    database.for_each("TARGET_INFO_CUDA_DEVICE", "pid cudaId gpuId", |cells| {
        visible.extend(cells.int::<i64>(0).zip(cells.int::<i32>(1)).zip(cells.int::<i64>(2)));
        Ok(())
    })?;
    let main = crate::main_process(processes.0.values());
    for (index, (&global, recording)) in processes.0.iter_mut().enumerate() {
        let (pid, facts) = (thread_of(global), &mut recording.facts);
        (facts.pid, facts.base_ns, facts.host, facts.vendor) =
            (Some(pid as i32), base_ns, host.clone(), Some("nvidia"));
        // The variables are those of `nsys` itself, so they are no rank of a launcher's many children.
        facts.rank = rank.filter(|_| main == Some(index)).map(|rank| (rank, "environment"));
        let own = visible.iter().filter(|((owner, _), _)| *owner == pid);
        facts.devices.extend(own.filter_map(|(&(_, index), gpu)| Some((index, gpus.get(gpu)?.clone()))));
        if !database.damage.is_empty() {
            recording.truncated(&database.damage.join("; "));
        }
    }
    Ok(())
}
