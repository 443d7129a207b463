//! Links device work to the call that launched it, and the call to its kernel.

use std::rc::Rc;

use foldhash::HashMap;

const MAX_NAME_BYTES: usize = 32 << 20;
const NO_KERNEL: u32 = u32::MAX;
/// A graph's launch has many.
const NO_SINGLE_KERNEL: u32 = u32::MAX - 1;

struct Launch {
    correlation: i64,
    start_ns: i64,
    kernel: u32,
}

#[derive(Default)]
pub struct Launches {
    launches: Vec<Launch>,
    names: Vec<Rc<str>>,
    ids: HashMap<Rc<str>, u32>,
    name_bytes: usize,
}

impl Launches {
    pub fn add(&mut self, correlation: i64, start_ns: i64) {
        self.launches.push(Launch { correlation, start_ns, kernel: NO_KERNEL });
    }

    /// Once, before any is looked up.
    pub fn sort(&mut self) {
        self.launches.sort_unstable_by_key(|launch| (launch.correlation, launch.start_ns));
    }

    fn position(&self, correlation: Option<i64>) -> Option<usize> {
        let correlation = correlation.filter(|&correlation| correlation != 0)?;
        let at = self.launches.partition_point(|launch| launch.correlation < correlation);
        (self.launches.get(at)?.correlation == correlation).then_some(at)
    }

    pub fn start_ns(&self, correlation: Option<i64>) -> Option<i64> {
        Some(self.launches[self.position(correlation)?].start_ns)
    }

    pub fn set_kernel(&mut self, correlation: Option<i64>, name: &str) {
        let Some(at) = self.position(correlation) else { return };
        let id = (self.launches[at].kernel == NO_KERNEL).then(|| self.intern(name)).flatten();
        self.launches[at].kernel = id.unwrap_or(NO_SINGLE_KERNEL);
    }

    fn intern(&mut self, name: &str) -> Option<u32> {
        if !self.ids.contains_key(name) && self.name_bytes < MAX_NAME_BYTES {
            let name = Rc::<str>::from(name);
            self.name_bytes += name.len() + 64;
            self.ids.insert(name.clone(), self.names.len() as u32);
            self.names.push(name);
        }
        self.ids.get(name).copied()
    }

    pub fn kernel(&self, correlation: Option<i64>) -> Option<&str> {
        Some(self.names.get(self.launches[self.position(correlation)?].kernel as usize)?)
    }
}
