//! NVIDIA's devices and, through NVML, their gauges.

mod api;
mod physical;

use std::collections::{BTreeMap, BTreeSet};

use api::{Handle, Nvml};
use gputrace_recorder::{Config, Device, Source, record_if_running};

use crate::cuda::{self, driver};
use crate::per_process::PerProcess;
use crate::vendor::devices::{self, Monitor};
use crate::{cupti, startup};

static FROM_CUPTI: PerProcess<Vec<Device>> = PerProcess::new();

pub fn describe(device: Device) {
    if let Some(mut waiting) = FROM_CUPTI.lock() {
        waiting.push(device);
    }
}

/// Call it on an application thread, as the driver starts.
pub fn start() {
    devices::watch(&cuda::VENDOR, |config| {
        let (has_driver, visible) = (driver::is_loaded(), startup::variable(b"CUDA_VISIBLE_DEVICES"));
        let cupti_holder = cupti::other_holder();
        move || Watcher {
            config,
            cupti_holder,
            has_driver,
            visible: visible.map(|visible| String::from_utf8_lossy(&visible).into()),
            nvml: None,
            has_listed: false,
            devices: BTreeMap::new(),
            watched: BTreeSet::new(),
        }
    });
}

struct Watcher {
    config: &'static Config,
    cupti_holder: Option<String>,
    has_driver: bool,
    visible: Option<String>,
    /// `None` until there is a device.
    nvml: Option<Option<Nvml>>,
    has_listed: bool,
    devices: BTreeMap<i32, Option<Handle>>,
    /// Those whose Xid errors have been asked for.
    watched: BTreeSet<i32>,
}

impl Monitor for Watcher {
    const SOURCE: Source = Source::Nvml;

    fn new_devices(&mut self) -> Vec<Device> {
        let count = (self.has_driver && !self.has_listed).then(driver::device_count).flatten();
        self.has_listed |= count.is_some();
        let from_cupti =
            FROM_CUPTI.lock().map(|mut waiting| std::mem::take(&mut *waiting)).unwrap_or_default();
        let mut found = Vec::new();
        for mut device in (0..count.unwrap_or(0)).filter_map(driver::describe).chain(from_cupti) {
            if !self.config.devices.contains(device.index) || self.devices.contains_key(&device.index) {
                continue;
            }
            let report = |why: &String| {
                if self.has_driver {
                    record_if_running(Self::SOURCE, |writer| writer.unavailable(why));
                }
            };
            let nvml = self.nvml.get_or_insert_with(|| {
                self.config.wanted.metrics.then(|| Nvml::load().inspect_err(report).ok())?
            });
            let handle = physical::locate(&mut device, self.visible.as_deref(), nvml.as_ref());
            if handle.is_none() && nvml.is_some() {
                report(&format!("NVML does not know device {}, so it has no metrics.", device.index));
            }
            self.devices.insert(device.index, handle);
            found.push(device);
        }
        found
    }

    fn read_gauges(&mut self, devices: &[i32], metric: impl Fn(i32, &str, i64)) {
        let Some(Some(nvml)) = &self.nvml else { return };
        let devices = || devices.iter().filter_map(|&device| Some((device, (*self.devices.get(&device)?)?)));
        for (device, handle) in devices() {
            if self.watched.insert(device) {
                nvml.watch_xids(handle);
            }
            nvml.gauges(handle).for_each(|(name, value)| metric(device, name, value));
        }
        for (erring, xid) in nvml.xids() {
            devices()
                .filter(|&(_, handle)| nvml.whole(handle) == erring)
                .for_each(|(device, _)| metric(device, "xid", xid));
        }
    }

    fn follow_orders(&self) {
        cupti::start_if_ordered(self.cupti_holder.as_ref());
    }

    fn check_coverage(&self) {
        cupti::report_if_never_called(self.config);
    }
}
