//! Kineto's categories, in their CUDA, ROCm and older spellings.

use gputrace_schema::{CallRow, CopyRow, KernelRow, MemoryRow, RangeRow};

use super::Trace;
use super::event::Event;
use crate::Result;

const MAX_DEVICES: i32 = 1024;

/// From a name such as `Memcpy HtoD (Pinned -> Device)` or `CopyHostToDevice`. An array is on the device.
fn copy_kind(name: &str) -> &'static str {
    const KINDS: [(&[&str], &str); 6] = [
        (&["Memset", "Fill"], "fill"),
        (&["HtoD", "HtoA", "HostToDevice"], "host_to_device"),
        (&["DtoH", "AtoH", "DeviceToHost"], "device_to_host"),
        (&["DtoD", "AtoA", "AtoD", "DtoA", "DeviceToDevice"], "device_to_device"),
        (&["HtoH", "HostToHost"], "host_to_host"),
        (&["PtoP"], "peer"),
    ];
    KINDS
        .iter()
        .find(|(parts, _)| parts.iter().any(|part| name.contains(part)))
        .map_or("unknown", |(_, kind)| kind)
}

/// Without arguments, the track tells: a device's is numbered by its index and stream.
fn queue(event: &Event<'_>) -> (Option<i32>, Option<i64>) {
    let device = event.args.get("device").or(event.args.get("inDevice")).or(event.pid).int();
    let by_track = || str::from_utf8(event.tid.raw()).ok()?.trim_start_matches("stream ").trim().parse().ok();
    (
        device.filter(|device| (0..MAX_DEVICES).contains(device)),
        event.args.get("stream").address().or_else(by_track),
    )
}

impl Trace {
    pub(super) fn complete(&mut self, event: &Event<'_>) -> Result<()> {
        let (args, category) = (event.args, &*event.category);
        let kind = match category {
            "kernel" | "Kernel" => return self.kernel(event),
            "gpu_memcpy" | "Memcpy" => return self.copy(event, copy_kind(&event.name)),
            "gpu_memset" | "Memset" => return self.copy(event, "fill"),
            "cuda_runtime"
            | "cuda_driver"
            | "Runtime"
            | "hip_runtime"
            | "xpu_runtime"
            | "privateuse1_runtime" => {
                self.recording.facts.pid = event.pid.int();
                let op = args.get("External id").int().filter(|&op| op != 0);
                return self.recording.call(CallRow { op, ..event.call(args.get("correlation").int()) });
            }
            // The profiler's own span, and ranges that it projects onto the device's track.
            "Trace" | "gpu_user_annotation" => return Ok(()),
            "cuda_sync" | "overhead" | "cuda_profiler_range" => {
                self.skip(category);
                return Ok(());
            }
            "cpu_op" | "Operator" => "op",
            "python_function" => "python",
            "user_annotation" => "user",
            _ if self.try_ascend(event)? => return Ok(()),
            _ => return self.recording.range(event.range("user", "chrome")),
        };
        let correlation = args.get("External id").int();
        if event.name == "record_param_comms" {
            self.operations.announce(correlation, args, &mut self.recording.facts);
        }
        self.recording.facts.pid = event.pid.int();
        self.recording.range(RangeRow { correlation, ..event.range(kind, "pytorch") })
    }

    fn kernel(&mut self, event: &Event<'_>) -> Result<()> {
        let (args, (device, stream)) = (event.args, queue(event));
        let row = KernelRow {
            device,
            stream,
            correlation: args.get("correlation").int(),
            graph: args.get("graph id").int().filter(|&graph| graph != 0),
            ..event.shaped_kernel()
        };
        let operation = self.operations.of_kernel(args, &mut self.recording.facts);
        self.recording.kernel(row, operation.as_ref().map(|operation| operation.row()))
    }

    fn copy(&mut self, event: &Event<'_>, kind: &'static str) -> Result<()> {
        let (args, (device, stream)) = (event.args, queue(event));
        let mut ends = [args.get("toDevice").int(), args.get("fromDevice").int()].into_iter().flatten();
        self.recording.copy(CopyRow {
            bytes: args.get("bytes").int(),
            device,
            peer_device: ends.find(|&end| Some(end) != device),
            stream,
            correlation: args.get("correlation").int(),
            ..event.copy(kind)
        })
    }

    pub(super) fn memory(&mut self, event: &Event<'_>) -> Result<()> {
        let (args, Some(time_ns)) = (event.args, event.start_ns) else {
            self.skip("memory with no time");
            return Ok(());
        };
        let (bytes, is_host) = (args.get("Bytes").int::<i64>(), args.get("Device Type").int() == Some(0));
        self.recording.memory(MemoryRow {
            time_ns,
            action: match bytes {
                _ if event.name == "[OutOfMemory]" => "oom",
                Some(..0) => "free",
                _ => "alloc",
            },
            allocator: "pytorch",
            space: Some(if is_host { "host" } else { "device" }),
            device: args.get("Device Id").int().filter(|&device| device >= 0 && !is_host),
            address: args.get("Addr").address(),
            bytes: bytes.map(i64::abs),
            allocated_bytes: args.get("Total Allocated").int(),
            reserved_bytes: args.get("Total Reserved").int(),
            thread: event.tid.int(),
            ..MemoryRow::default()
        })
    }
}
