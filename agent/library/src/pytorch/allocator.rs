//! Tensors' blocks. Allocators report them to c10 whether or not a profiler listens.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};

use gputrace_recorder::{
    Config, Heap, MemoryBody, Source, UNKNOWN, Writer, discreetly, record, record_if_running,
};

use super::attach::ATTACHED;
use super::record_unless_helper;
use super::stand_in::stand_in;
use crate::call_stack;
use crate::vendor::devices;

/// Of `c10::DeviceType`.
const CPU: u8 = 0;

// The CPU's reporter is stood in for as a whole, since to switch it on would shift `torch.profiler`'s totals.
stand_in! {
    "_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm" => |[_, address, bytes, ..]| _ = on_host(address, bytes as i64);
    "_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv" => |[_, address, ..]| _ = on_host(address, UNKNOWN);
    "_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm" => |[_, bytes, ..]| _ = refused(None, bytes, [UNKNOWN; 2]);
    "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE" => |arguments| _ = on_device(arguments);
    "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE" => |[bytes, allocated, reserved, device, _]| {
        device_in(device).map(|device| refused(Some(device), bytes, [allocated as i64, reserved as i64]));
    };
}

/// A copy of the setting. Each tensor asks, and the way to the settings themselves is three cache misses.
pub static FOLLOWS_HOST: AtomicBool = AtomicBool::new(false);

/// The last backward pass that allocated, on whichever thread.
static LAST_BACKWARD: AtomicI32 = AtomicI32::new(-1);

thread_local! {
    /// As of this thread's last allocation: that pass, autograd's count of nodes, and whether a graph was being built.
    static GRAPH: Cell<(i32, u64, bool)> = const { Cell::new((-1, 0, false)) };
}

/// Activations are what is allocated from the first node of a graph until its backward pass.
pub fn purpose() -> Option<&'static str> {
    let (backward_pass, nodes_made) = ATTACHED.get()?.autograd?;
    // SAFETY: both only read a thread-local.
    let (pass, nodes) = unsafe { (backward_pass(), nodes_made()) };
    if pass >= 0 {
        LAST_BACKWARD.store(pass, Relaxed);
        return Some("gradients");
    }
    let (last_pass, (pass_before, nodes_before, was_building)) = (LAST_BACKWARD.load(Relaxed), GRAPH.get());
    let is_building = nodes != nodes_before || (was_building && last_pass == pass_before);
    GRAPH.set((last_pass, nodes, is_building));
    is_building.then_some("activations")
}

/// A `c10::Device` is its type and its index, a byte each.
fn device_in(word: usize) -> Option<i32> {
    let [kind, index, ..] = word.to_le_bytes();
    (kind != CPU).then_some((index as i8).into())
}

fn wanted() -> Option<&'static Config> {
    gputrace_recorder::config().filter(|config| config.wanted.memory && ATTACHED.get().is_some())
}

#[inline]
fn event(
    writer: &Writer,
    device: Option<i32>,
    address: usize,
    bytes: i64,
    [allocated, reserved]: [i64; 2],
) -> MemoryBody {
    let space = writer.constant(if device.is_some() { "device" } else { "host" });
    let heap =
        Heap { allocator: writer.constant("pytorch"), space, device: device.map_or(UNKNOWN, Into::into) };
    MemoryBody { allocated, reserved, ..writer.memory_event(heap, address, bytes) }
}

#[inline]
fn allocate(writer: &mut Writer, config: &Config, mut event: MemoryBody) {
    event.origin.stack = call_stack::of_allocation(writer, config);
    writer.allocate(event, "alloc", purpose());
}

/// A free has no size.
#[inline(always)]
fn on_host(address: usize, bytes: i64) -> Option<()> {
    FOLLOWS_HOST.load(Relaxed).then(|| record_on_host(address, bytes))?
}

#[inline(never)]
fn record_on_host(address: usize, bytes: i64) -> Option<()> {
    let config = gputrace_recorder::config().filter(|config| config.wanted.host_memory && address != 0)?;
    let event = |writer: &Writer| event(writer, None, address, bytes, [UNKNOWN; 2]);
    match bytes {
        UNKNOWN => record_if_running(Source::Memory, |writer| writer.free(event(writer), "free", false)),
        _ => record_unless_helper(Source::Memory, |writer| allocate(writer, config, event(writer))),
    }
}

/// A free's size is negative.
fn on_device([address, bytes, allocated, reserved, device]: [usize; 5]) -> Option<()> {
    let (device, bytes) = (device_in(device)?, bytes as i64);
    let config = wanted().filter(|config| config.devices.contains(device) && bytes != 0)?;
    devices::note_use(device);
    record(Source::Memory, |writer| {
        // A server may have no range for that.
        super::attach::follow_orders();
        let event =
            event(writer, Some(device), address, bytes.saturating_abs(), [allocated as i64, reserved as i64]);
        if bytes > 0 { allocate(writer, config, event) } else { writer.free(event, "free", false) }
    })
}

#[cold]
fn refused(device: Option<i32>, bytes: usize, totals: [i64; 2]) -> Option<()> {
    let config = wanted().filter(|config| device.is_none_or(|device| config.devices.contains(device)))?;
    discreetly(|| {
        let room = match device {
            None => gputrace_recorder::host_memory(),
            Some(device) => devices::vendor().and_then(|vendor| (vendor.free_and_total_bytes)(device)),
        };
        record(Source::Memory, |writer| {
            let bytes = bytes.try_into().unwrap_or(i64::MAX);
            let mut event = event(writer, device, 0, bytes, totals);
            event.origin.stack = call_stack::current(writer, config);
            writer.refuse(event, room);
        })
    })
}
