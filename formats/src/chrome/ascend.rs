//! Huawei's `trace_view.json` and `msprof.json`, whose device and runtime events have no category.

use foldhash::HashSet;
use gputrace_schema::classify::{self, Category};
use gputrace_schema::{CallRow, CollectiveRow, CopyRow, KernelRow};

use super::Trace;
use super::event::Event;
use crate::Result;

const KERNEL_TASKS: [&str; 6] = ["AI_CORE", "AI_VECTOR_CORE", "AI_CPU", "MIX_AI", "KERNEL_", "DSA"];
const COPY_TASKS: [&str; 3] = ["MEMCPY", "SDMA", "PCIE_DMA"];
const CALL_PREFIXES: [&str; 3] = ["AscendCL@", "Runtime@", "Node@"];
/// The tracks of the profiler's own overlap analysis.
const DERIVED: [&str; 4] = ["Computing", "Communication", "Communication(Not Overlapped)", "Free"];

/// A collective may stand on the device's track and on HCCL's. These are the starts and lengths.
pub type Seen = HashSet<(Option<i64>, Option<i64>)>;

impl Trace {
    /// False if it is not one of theirs.
    pub(super) fn try_ascend(&mut self, event: &Event<'_>) -> Result<bool> {
        let (args, name) = (event.args, &*event.name);
        let correlation = args.get("connection_id").int();
        let stream = args.get("Physic Stream Id").or(args.get("Stream Id")).int();
        let device = args.get("Device Id").int().or(Some(0));
        let task = args.get("Task Type").text().map(|task| task.to_ascii_uppercase());
        let is_task = |kinds: &[&str]| {
            task.as_ref().is_some_and(|task| kinds.iter().any(|kind| task.starts_with(kind)))
        };
        let kernel = KernelRow { device, stream, correlation, ..event.kernel() };
        if let Some(name) = CALL_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
            self.recording.call(CallRow { name, ..event.call(correlation) })?;
        } else if name.starts_with("hcom_") && !matches!(&*event.category, "enqueue" | "dequeue") {
            if self.ascend.insert((event.start_ns, event.duration_ns)) {
                let element =
                    args.get("data_type").text().and_then(|spelling| classify::element_type(&spelling));
                // As in `hcom_allReduce__503_98_1`: the end of the group's hash, then two counters.
                let (name, numbers) = name.split_once("__").unwrap_or((name, ""));
                let op = classify::kernel_operation(name);
                let ranks = if matches!(op, "all_gather" | "reduce_scatter") {
                    args.get("rank_size").int()
                } else {
                    Some(1)
                };
                let operation = CollectiveRow {
                    op,
                    comm: numbers.split('_').next().filter(|comm| !comm.is_empty()),
                    bytes: element.and_then(|(_, size)| {
                        size.checked_mul(args.get("count").int()?)?.checked_mul(ranks?)
                    }),
                    dtype: element.map(|(dtype, _)| dtype),
                    backend: Some("hccl"),
                    ..CollectiveRow::default()
                };
                self.recording.kernel(kernel, Some(operation))?;
            }
        } else if name.ends_with("AicpuKernel") && classify::kernel_category(name) == Category::Communication
        {
            self.skip("part of an HCCL operation");
        } else if is_task(&KERNEL_TASKS) {
            self.recording.kernel(kernel, None)?;
        } else if is_task(&COPY_TASKS) {
            let bytes = args.get("size(B)").int();
            self.recording.copy(CopyRow { bytes, device, stream, correlation, ..event.copy("unknown") })?;
        } else if let Some(task) = &task {
            self.skip(task);
        } else if args.get("task type").exists() {
            self.skip("part of an HCCL operation");
        } else if DERIVED.contains(&name) && event.category.is_empty() && args.fields().next().is_none() {
            self.skip("overlap analysis");
        } else {
            return Ok(false);
        }
        self.recording.facts.vendor = Some("ascend");
        Ok(true)
    }
}
