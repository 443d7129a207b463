//! Reads activity records. CUPTI fills only its newest struct of each kind, but from 12.0 to 13.5 each
//! new one only adds fields at its end, so one set of offsets serves. The tests check them against
//! NVIDIA's headers.

use std::ffi::c_char;

use bytemuck::Pod;
use gputrace_recorder::{Activity, CallBody, CopyBody, Device, KernelBody, Queue, UNKNOWN};
use gputrace_schema::{classify, flags};

use super::api::Layer;
use super::callbacks::widen;
use crate::cuda::driver::uuid_text;
use crate::kernel_names::MAX_MANGLED_BYTES;
use crate::loader::c_bytes;

/// `CUpti_ActivityKind`.
pub mod kind {
    pub const MEMCPY: u32 = 1;
    pub const MEMSET: u32 = 2;
    pub const DRIVER: u32 = 4;
    pub const RUNTIME: u32 = 5;
    pub const DEVICE: u32 = 8;
    /// The plain kind of kernel record would make kernels run one at a time.
    pub const CONCURRENT_KERNEL: u32 = 10;
    pub const PEER_MEMCPY: u32 = 22;
    /// One record a replay, in place of one a node.
    pub const GRAPH: u32 = 51;

    /// Calls are on even without `calls`: work takes its step from them.
    pub const ENABLED: [(u32, &str); 7] = [
        (DEVICE, "devices"),
        (CONCURRENT_KERNEL, "kernels"),
        (MEMCPY, "copies"),
        (PEER_MEMCPY, "peer copies"),
        (MEMSET, "fills"),
        (RUNTIME, "runtime calls"),
        (DRIVER, "driver calls"),
    ];
}

/// `step` is not yet known.
pub enum Record<'a> {
    Kernel(KernelBody, &'a [u8]),
    Copy(CopyBody, &'static str),
    Call(CallBody, Layer, u32),
    Device(Device),
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn at<T: Pod>(&self, offset: usize) -> Option<T> {
        self.0.get(offset..offset + size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    fn text(&self, offset: usize) -> Option<&'a [u8]> {
        let pointer = std::ptr::with_exposed_provenance::<c_char>(self.at(offset)?);
        // SAFETY: CUPTI's names are null or C strings that it never frees.
        unsafe { c_bytes(pointer, MAX_MANGLED_BYTES) }
    }

    /// The end follows the start. A zero is a time that was not measured.
    fn activity(&self, start: usize, correlation: usize) -> Option<Activity> {
        let [start_ns, end_ns]: [i64; 2] = self.at(start)?;
        let flags = match (start_ns, end_ns) {
            (0, _) => flags::UNTIMED,
            (_, 0) => flags::UNFINISHED,
            _ if end_ns < start_ns || start_ns < 0 => flags::IMPOSSIBLE_TIME,
            _ => 0,
        };
        Some(Activity {
            start_ns,
            end_ns,
            correlation: widen(self.at(correlation)?),
            step: UNKNOWN,
            flags: flags.into(),
        })
    }

    /// The stream is two fields after the device.
    fn queue(&self, device: usize, graph: usize) -> Option<Queue> {
        let graph = Some(self.at::<u32>(graph)?).filter(|&graph| graph != 0).map_or(UNKNOWN, i64::from);
        Some(Queue { device: self.at(device)?, stream: self.at(device + 8)?, graph })
    }

    fn kernel(&self) -> Option<Record<'a>> {
        let [static_bytes, dynamic_bytes]: [i32; 2] = self.at(76)?;
        let body = KernelBody {
            activity: self.activity(16, 92)?,
            queue: self.queue(40, 156)?,
            grid: self.at(52)?,
            block: self.at(64)?,
            registers: self.at::<u16>(6)?.into(),
            shared_bytes: static_bytes.saturating_add(dynamic_bytes),
            code: 0,
        };
        Some(Record::Kernel(body, self.text(104).unwrap_or_default()))
    }

    fn graph(&self) -> Option<Record<'a>> {
        let queue = Queue { device: self.at(24)?, stream: self.at(36)?, graph: self.at::<u32>(28)?.into() };
        let body = KernelBody { activity: self.activity(8, 4)?, queue, ..KernelBody::default() };
        Some(Record::Kernel(body, classify::GRAPH_REPLAY.as_bytes()))
    }

    fn copy(&self, kind: &'static str) -> Option<Record<'a>> {
        let (activity, queue) = (self.activity(16, 44)?, self.queue(32, 72)?);
        Some(Record::Copy(CopyBody { activity, queue, bytes: self.at(8)?, peer_device: UNKNOWN }, kind))
    }

    fn peer_copy(&self) -> Option<Record<'a>> {
        let (activity, queue) = (self.activity(16, 60)?, self.queue(32, 80)?);
        let (source, destination): (i32, i32) = (self.at(44)?, self.at(52)?);
        let peer_device = if source == queue.device { destination } else { source }.into();
        Some(Record::Copy(CopyBody { activity, queue, bytes: self.at(8)?, peer_device }, "peer"))
    }

    fn call(&self, layer: Layer) -> Option<Record<'a>> {
        let body = CallBody {
            activity: self.activity(8, 32)?,
            thread: self.at(28)?,
            result: self.at(36)?,
            function: 0,
        };
        Some(Record::Call(body, layer, self.at(4)?))
    }

    fn device(&self) -> Option<Record<'a>> {
        let ([is_visible, is_mig], [major, minor]): ([u8; 2], [u32; 2]) = (self.at(144)?, self.at(104)?);
        let mig_uuid = self.at(160).filter(|_| is_mig != 0).and_then(|bytes| uuid_text("MIG", bytes));
        (is_visible != 0).then_some(Record::Device(Device {
            index: self.at(112)?,
            vendor: "nvidia".into(),
            name: self.text(136).map(|name| String::from_utf8_lossy(name).chars().take(256).collect()),
            uuid: mig_uuid.or(uuid_text("GPU", self.at(120)?)),
            memory_bytes: self.at(16),
            architecture: Some(format!("sm_{major}{minor}")),
            compute_units: self.at(44),
            ..Device::default()
        }))
    }
}

/// `CUpti_ActivityMemcpyKind`. An array is device memory.
fn direction(copy_kind: u8) -> &'static str {
    match copy_kind {
        1 | 3 => "host_to_device",
        2 | 4 => "device_to_host",
        5..=8 => "device_to_device",
        9 => "host_to_host",
        10 => "peer",
        _ => "unknown",
    }
}

/// `None` for a kind that someone else enabled, and for a device that the process cannot see.
pub fn read(record: &[u8]) -> Option<Record<'_>> {
    let fields = Fields(record);
    match fields.at(0)? {
        kind::CONCURRENT_KERNEL => fields.kernel(),
        kind::GRAPH => fields.graph(),
        kind::MEMCPY => fields.copy(direction(fields.at(4)?)),
        kind::MEMSET => fields.copy("fill"),
        kind::PEER_MEMCPY => fields.peer_copy(),
        kind::RUNTIME => fields.call(Layer::Runtime),
        kind::DRIVER => fields.call(Layer::Driver),
        kind::DEVICE => fields.device(),
        _ => None,
    }
}
