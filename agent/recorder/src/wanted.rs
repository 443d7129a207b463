//! Which sources record: as `GPUTRACE_RECORD` has it, and as `gputrace capture` changes that in a running process.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub kernels: bool,
    pub calls: bool,
    pub ranges: bool,
    pub collectives: bool,
    pub memory: bool,
    pub metrics: bool,
    pub adapters: bool,
    pub code: bool,
    pub graph_nodes: bool,
    pub ops: bool,
    pub shapes: bool,
    pub stacks: bool,
    pub host_memory: bool,
    /// Launches are wanted, and nothing more about them.
    pub plain_launches: bool,
    /// `kernels` is on by name, and not only by default.
    pub names_kernels: bool,
    /// CUPTI costs more than a default may, so NVIDIA's kernels are timed only on request.
    pub cupti: bool,
}

/// Sources whose rows are dropped while they run on. They follow what is open or live, and with a hole in that
/// they would show hangs and leaks that never were.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Muted {
    pub kernels: bool,
    pub calls: bool,
    pub ranges: bool,
    pub collectives: bool,
    pub memory: bool,
    pub metrics: bool,
}

pub struct Change {
    pub wanted: Wanted,
    pub muted: Muted,
    /// What was asked for and can be had only from the start.
    pub too_late: Vec<&'static str>,
}

impl Default for Wanted {
    fn default() -> Self {
        Self {
            kernels: true,
            calls: true,
            ranges: true,
            collectives: true,
            memory: true,
            metrics: true,
            adapters: true,
            code: false,
            graph_nodes: false,
            ops: false,
            shapes: false,
            stacks: false,
            host_memory: false,
            plain_launches: true,
            names_kernels: false,
            cupti: false,
        }
    }
}

impl Wanted {
    fn switch(&mut self, name: &str) -> Option<&mut bool> {
        Some(match name {
            "kernels" => &mut self.kernels,
            "calls" => &mut self.calls,
            "ranges" => &mut self.ranges,
            "collectives" => &mut self.collectives,
            "memory" => &mut self.memory,
            "metrics" => &mut self.metrics,
            "adapters" => &mut self.adapters,
            "code" => &mut self.code,
            "graph_nodes" => &mut self.graph_nodes,
            "ops" => &mut self.ops,
            "shapes" => &mut self.shapes,
            "stacks" => &mut self.stacks,
            "host_memory" => &mut self.host_memory,
            _ => return None,
        })
    }

    /// `None` unless the text is a list such as `+ops,-calls`.
    pub fn with(&self, text: &str) -> Option<Self> {
        let mut wanted = self.clone();
        for item in crate::config::items(text) {
            let (name, is_on) = (item.strip_prefix(['+', '-']).unwrap_or(item), !item.starts_with('-'));
            *wanted.switch(name)? = is_on;
            wanted.ops |= wanted.shapes && name == "shapes";
            wanted.shapes &= wanted.ops;
            wanted.names_kernels |= name == "kernels";
        }
        wanted.cupti =
            wanted.kernels && (wanted.names_kernels || wanted.code || wanted.graph_nodes || wanted.ops);
        wanted.plain_launches = wanted.calls && !(wanted.code || wanted.ops || wanted.stacks);
        Some(wanted)
    }

    /// What comes of changing the settings that a process began with, `self`, where it now runs with `now`.
    pub fn change(&self, now: &Self, text: &str, is_paused: bool) -> Option<Change> {
        const ALL_OFF: &str = "-kernels,-calls,-ranges,-collectives,-memory,-metrics,-ops,-stacks";
        let asked = self.with(text)?.with(if is_paused { ALL_OFF } else { "" })?;
        let fixed = [
            ("kernels", asked.kernels && !self.kernels),
            ("ranges", asked.ranges && !self.ranges),
            ("collectives", asked.collectives && !self.collectives),
            ("metrics", asked.metrics && !self.metrics),
            ("adapters", asked.adapters != self.adapters),
            ("graph_nodes", asked.graph_nodes != self.graph_nodes),
            ("host_memory", now.host_memory && !asked.host_memory),
        ];
        let wanted = Self {
            kernels: self.kernels,
            ranges: self.ranges,
            collectives: self.collectives,
            metrics: self.metrics,
            adapters: self.adapters,
            graph_nodes: self.graph_nodes,
            memory: now.memory || asked.memory,
            host_memory: now.host_memory || asked.host_memory,
            cupti: self.kernels && asked.cupti,
            ..asked.clone()
        };
        let muted = Muted {
            kernels: wanted.kernels && !asked.kernels,
            calls: self.calls && !asked.calls,
            ranges: wanted.ranges && !asked.ranges,
            collectives: wanted.collectives && !asked.collectives,
            memory: (wanted.memory && !asked.memory) || (wanted.host_memory && is_paused),
            metrics: wanted.metrics && !asked.metrics,
        };
        let too_late = fixed.into_iter().filter_map(|(name, is_asked)| is_asked.then_some(name)).collect();
        Some(Change { wanted, muted, too_late })
    }
}

impl Muted {
    pub fn names(self) -> Vec<&'static str> {
        let Self { kernels, calls, ranges, collectives, memory, metrics } = self;
        let names = ["kernels", "calls", "ranges", "collectives", "memory", "metrics"];
        let each = names.into_iter().zip([kernels, calls, ranges, collectives, memory, metrics]);
        each.filter_map(|(name, is_muted)| is_muted.then_some(name)).collect()
    }
}

#[test]
fn a_change_stops_only_the_sources_that_keep_no_state() {
    let first = Wanted::default().with("-metrics").unwrap();
    let Change { wanted, muted, too_late } = first.change(&first, "+shapes,+metrics,-memory", false).unwrap();
    assert!(wanted.ops && wanted.memory && !wanted.metrics && wanted.cupti);
    assert_eq!((muted.names(), too_late), (vec!["memory"], vec!["metrics"]));

    let Change { wanted, muted, .. } = first.change(&wanted, "+shapes", true).unwrap();
    assert!(!wanted.cupti && wanted.collectives && !wanted.calls && !wanted.ops && !wanted.shapes);
    assert_eq!(muted.names(), ["kernels", "calls", "ranges", "collectives", "memory"]);
    assert_eq!(first.change(&wanted, "", false).unwrap().wanted, first);
}

#[test]
fn cupti_runs_only_for_what_needs_kernels() {
    let with = |text| Wanted::default().with(text).unwrap();
    for text in
        ["+kernels", "kernels,-calls", "+code", "+graph_nodes", "+ops", "+shapes", "-kernels,+kernels"]
    {
        assert!(with(text).cupti, "{text}");
    }
    for text in ["", "+calls", "+stacks,+host_memory", "+code,-kernels", "+kernels,-kernels", "+ops,-ops"] {
        assert!(!with(text).cupti, "{text}");
    }
    let ordered = |first, text| with(first).change(&with(first), text, false).unwrap();
    assert!(ordered("", "+kernels").wanted.cupti && ordered("", "+kernels").too_late.is_empty());
    assert!(!ordered("+kernels", "-kernels").wanted.cupti);
    assert!(!ordered("-kernels", "+kernels").wanted.cupti);
    assert_eq!(ordered("-kernels", "+kernels").too_late, ["kernels"]);
}
