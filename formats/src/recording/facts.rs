//! What a file says of its process, apart from events.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Facts {
    /// With what gave it.
    pub rank: Option<(i32, &'static str)>,
    pub world_size: Option<i32>,
    pub host: Option<String>,
    pub(crate) pid: Option<i32>,
    pub(crate) versions: BTreeMap<String, String>,
    /// What the file's times count from.
    pub(crate) base_ns: i64,
    pub(crate) vendor: Option<&'static str>,
    pub(crate) devices: BTreeMap<i32, Device>,
    pub(crate) groups: BTreeMap<String, Group>,
    /// How many members were worked out and not listed. A few bytes can stand for very many.
    pub(crate) strided_members: usize,
}

#[derive(Clone, Default)]
pub(crate) struct Device {
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub memory_bytes: Option<i64>,
    pub architecture: Option<String>,
    pub compute_units: Option<i32>,
    pub pci_bus_id: Option<String>,
}

#[derive(Default)]
pub(crate) struct Group {
    pub name: Option<String>,
    pub size: Option<i32>,
    pub members: Option<Vec<i32>>,
    pub backend: Option<String>,
    /// The last operation that this rank finished, where a dump tells.
    pub completed: Option<i64>,
}

impl Group {
    pub fn describe(&mut self, name: Option<&str>, size: Option<i32>) {
        if self.name.is_none() {
            self.name = name.filter(|name| !matches!(*name, "" | "undefined")).map(Into::into);
        }
        self.size = self.size.or(size);
    }

    /// From text such as `[0, 4, 8]`. A list that was shortened tells nothing.
    pub fn list_members(&mut self, list: &str) {
        if self.members.is_none() {
            let rank = |text: &str| text.trim().parse().ok().filter(|&rank| rank >= 0);
            self.members = list.trim_matches(['[', ']']).split(',').map(rank).collect();
        }
    }

    /// The job's rank for an index in the group. PyTorch may leave the whole world's members unlisted.
    pub fn rank_of(&self, index: usize, world_size: Option<i32>) -> Option<i32> {
        let is_world =
            self.name.as_deref() == Some("default_pg") || (self.size.is_some() && self.size == world_size);
        match &self.members {
            Some(members) => members.get(index).copied(),
            None => i32::try_from(index).ok().filter(|_| is_world),
        }
    }
}
