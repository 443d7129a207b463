//! rocprofv3's JSON: a list of processes, each with tables of names and lists of records that use them.

use foldhash::HashMap;
use gputrace_schema::{CallRow, CopyRow, KernelRow, MemoryRow, RangeRow};

use crate::json::{Node, Stream};
use crate::recording::{Device, cut};
use crate::{Format, Recording, Result};

pub const KEY: &str = "rocprofiler-sdk-tool";
/// What records refer to. rocprofv3 writes these first; a file with sorted keys does not.
const NAME_TABLES: [&str; 3] = ["agents", "strings", "kernel_symbols"];
const GPU_AGENT: i32 = 2;

#[derive(Clone, Copy)]
enum Detail {
    Dispatch {
        kernel: Option<i64>,
        threads: [Option<i64>; 3],
        block: [Option<i32>; 3],
        shared_bytes: Option<i32>,
    },
    Copy {
        bytes: Option<i64>,
        source: Option<i64>,
    },
    Allocation {
        bytes: Option<i64>,
        address: Option<i64>,
    },
    Marker,
    Call,
}

struct Record {
    start_ns: Option<i64>,
    duration_ns: Option<i64>,
    /// The kind and the operation within it.
    operation: Option<(usize, usize)>,
    thread: Option<i64>,
    correlation: Option<i64>,
    agent: Option<i64>,
    stream: Option<i64>,
    detail: Detail,
}

fn handle(node: Node<'_>) -> Option<i64> {
    node.get("handle").or(node.get("value")).or(node).address()
}

fn triple<T: TryFrom<i64>>(node: Node<'_>) -> [Option<T>; 3] {
    ["x", "y", "z"].map(|axis| node.get(axis).int())
}

impl Record {
    fn of(list: &str, node: Node<'_>) -> Option<Self> {
        let dispatch = node.get("dispatch_info");
        let detail = match list {
            "kernel_dispatch" => Detail::Dispatch {
                kernel: dispatch.get("kernel_id").int(),
                threads: triple(dispatch.get("grid_size")),
                block: triple(dispatch.get("workgroup_size")),
                shared_bytes: dispatch.get("group_segment_size").int(),
            },
            "memory_copy" => {
                Detail::Copy { bytes: node.get("bytes").int(), source: handle(node.get("src_agent_id")) }
            }
            "memory_allocation" => Detail::Allocation {
                bytes: node.get("allocation_size").int(),
                address: handle(node.get("address")),
            },
            "marker_api" => Detail::Marker,
            _ if list.ends_with("_api") => Detail::Call,
            _ => return None,
        };
        let (start_ns, end_ns) =
            (node.get("start_timestamp").int::<i64>(), node.get("end_timestamp").int::<i64>());
        Some(Self {
            start_ns,
            duration_ns: start_ns.zip(end_ns).and_then(|(start_ns, end_ns)| end_ns.checked_sub(start_ns)),
            operation: node.get("kind").int().zip(node.get("operation").int()),
            thread: node.get("thread_id").int(),
            correlation: node.get("correlation_id").get("internal").int(),
            agent: handle(dispatch.get("agent_id").or(node.get("dst_agent_id")).or(node.get("agent_id"))),
            stream: handle(node.get("stream_id")),
            detail,
        })
    }
}

#[derive(Default)]
struct Names {
    tables_read: usize,
    devices: HashMap<i64, i32>,
    kernels: HashMap<i64, (String, Option<i32>)>,
    operations: Vec<Vec<String>>,
    markers: HashMap<i64, String>,
}

pub fn read(json: &mut Stream<'_>) -> Result<Vec<Recording>> {
    let mut recordings = Vec::new();
    if json.enter(b'[')? {
        while json.has_next()? {
            if json.enter(b'{')? {
                recordings.push(read_process(json)?);
                crate::check_processes(recordings.len())?;
            }
        }
    }
    Ok(recordings)
}

fn read_process(json: &mut Stream<'_>) -> Result<Recording> {
    let (mut recording, mut names, mut early, mut skipped) =
        (Recording::new(Format::Rocprof), Names::default(), Vec::new(), 0);
    recording.facts.vendor = Some("amd");
    while let Some(key) = json.next_key()? {
        match key.as_str() {
            "metadata" => {
                let metadata = json.value()?.unwrap_or_default();
                recording.facts.pid = metadata.get("pid").int();
                recording.facts.host = metadata.get("node").get("hostname").text().map(Into::into);
            }
            "agents" => json.for_each(|agent| {
                names.add_agent(agent, &mut recording);
                Ok(())
            })?,
            "kernel_symbols" => json.for_each(|symbol| {
                names.add_kernel(symbol);
                Ok(())
            })?,
            "strings" => names.read_strings(json)?,
            "buffer_records" if json.peek()? == Some(b'{') => {
                json.enter(b'{')?;
                while let Some(list) = json.next_key()? {
                    json.for_each(|node| {
                        match Record::of(&list, node) {
                            Some(record) if names.tables_read >= NAME_TABLES.len() => {
                                names.write(&record, &mut recording)?
                            }
                            Some(record) => early.push(record),
                            None => skipped += 1,
                        }
                        Ok(())
                    })?;
                }
            }
            _ => json.skip()?,
        }
        names.tables_read += usize::from(NAME_TABLES.contains(&key.as_str()));
    }
    early.iter().try_for_each(|record| names.write(record, &mut recording))?;
    if skipped > 0 {
        recording.note(format!("skipped {skipped} of its records that no table holds"));
    }
    Ok(recording)
}

impl Names {
    fn add_agent(&mut self, agent: Node<'_>, recording: &mut Recording) {
        let Some(id) = handle(agent.get("id")).filter(|_| agent.get("type").int() == Some(GPU_AGENT)) else {
            return;
        };
        let index = agent
            .get("gpu_index")
            .or(agent.get("logical_node_type_id"))
            .int()
            .unwrap_or(self.devices.len() as i32);
        self.devices.insert(id, index);
        let device = Device {
            name: agent.get("product_name").text().map(Into::into),
            architecture: agent.get("name").text().map(Into::into),
            compute_units: agent.get("cu_count").int(),
            memory_bytes: agent
                .get("mem_banks")
                .items()
                .next()
                .and_then(|bank| bank.get("size_in_bytes").int()),
            ..Device::default()
        };
        recording.facts.devices.insert(index, device);
    }

    fn add_kernel(&mut self, symbol: Node<'_>) {
        let spellings = ["formatted_kernel_name", "demangled_kernel_name", "kernel_name"];
        let name = spellings.iter().find_map(|key| symbol.get(key).text().filter(|name| !name.is_empty()));
        if let Some((id, name)) = symbol.get("kernel_id").int().zip(name) {
            self.kernels.insert(id, (name.into(), symbol.get("arch_vgpr_count").int()));
        }
    }

    fn read_strings(&mut self, json: &mut Stream<'_>) -> Result<()> {
        let owned = |node: Node<'_>| String::from(cut(&node.text().unwrap_or_default()));
        if !json.enter(b'{')? {
            return Ok(());
        }
        while let Some(key) = json.next_key()? {
            match key.as_str() {
                "buffer_records" => json.for_each(|kind| {
                    self.operations.push(kind.get("operations").items().map(owned).collect());
                    Ok(())
                })?,
                "marker_api" => json.for_each(|pair| {
                    self.markers.extend(pair.get("key").int().map(|id| (id, owned(pair.get("value")))));
                    Ok(())
                })?,
                _ => json.skip()?,
            }
        }
        Ok(())
    }

    fn write(&self, record: &Record, recording: &mut Recording) -> Result<()> {
        let Record { start_ns, duration_ns, thread, correlation, stream, .. } = *record;
        let device_of = |agent: Option<i64>| self.devices.get(&agent?).copied();
        let name = record.operation.and_then(|(kind, operation)| self.operations.get(kind)?.get(operation));
        let (device, name) = (device_of(record.agent), name.map_or("(unknown)", String::as_str));
        match record.detail {
            Detail::Dispatch { kernel, threads, block: [block_x, block_y, block_z], shared_bytes } => {
                let symbol = kernel.and_then(|id| self.kernels.get(&id));
                // HSA counts a grid in threads.
                let blocks = |threads: Option<i64>, block: Option<i32>| {
                    u64::try_from(threads?).ok()?.div_ceil(u64::try_from(block?).ok()?.max(1)).try_into().ok()
                };
                let row = KernelRow {
                    start_ns,
                    duration_ns,
                    name: symbol.map_or("(unknown)", |(name, _)| name),
                    device,
                    stream,
                    correlation,
                    grid_x: blocks(threads[0], block_x),
                    grid_y: blocks(threads[1], block_y),
                    grid_z: blocks(threads[2], block_z),
                    block_x,
                    block_y,
                    block_z,
                    registers: symbol.and_then(|&(_, registers)| registers),
                    shared_bytes,
                    ..KernelRow::default()
                };
                recording.kernel(row, None)
            }
            Detail::Copy { bytes, source } => {
                let (kind, peer_device) = match (device_of(source), device) {
                    _ if self.devices.is_empty() => ("unknown", None),
                    (None, None) => ("host_to_host", None),
                    (None, Some(_)) => ("host_to_device", None),
                    (Some(_), None) => ("device_to_host", None),
                    (Some(from), Some(to)) if from == to => ("device_to_device", None),
                    (Some(_), to) => ("peer", to),
                };
                let device = device_of(source).or(device);
                recording.copy(CopyRow {
                    start_ns,
                    duration_ns,
                    kind,
                    bytes,
                    device,
                    peer_device,
                    stream,
                    correlation,
                    ..CopyRow::default()
                })
            }
            Detail::Allocation { bytes, address } => {
                let is_free = name.contains("FREE");
                recording.memory(MemoryRow {
                    time_ns: start_ns.unwrap_or(0),
                    action: if is_free { "free" } else { "alloc" },
                    allocator: "hsa",
                    space: (!is_free).then_some(if device.is_some() { "device" } else { "host" }),
                    device,
                    address,
                    bytes: bytes.filter(|&bytes| bytes > 0),
                    thread,
                    correlation,
                    ..MemoryRow::default()
                })
            }
            Detail::Marker => {
                let kind = if name == "roctxMarkA" { "mark" } else { "user" };
                let name = correlation.and_then(|id| self.markers.get(&id)).map_or(name, String::as_str);
                recording.range(RangeRow {
                    start_ns,
                    duration_ns,
                    name,
                    kind,
                    thread,
                    source: Some("roctx"),
                    ..RangeRow::default()
                })
            }
            Detail::Call => recording.call(CallRow {
                start_ns,
                duration_ns,
                name,
                thread,
                correlation,
                ..CallRow::default()
            }),
        }
    }
}
