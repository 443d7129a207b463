//! A process and its ancestors, as `/proc` shows them.

use std::fs;

use crate::{Variables, command};

const MAX_ANCESTORS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    /// Clock ticks from boot to its start. With the pid, this names a process for good.
    pub start_ticks: u64,
    pub argv: Vec<String>,
}

impl Process {
    /// The process and its parent's pid.
    fn read(pid: i32) -> Option<(Self, i32)> {
        let (parent, start_ticks) = parse_stat(&fs::read(format!("/proc/{pid}/stat")).ok()?)?;
        let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let arguments = line.strip_suffix(&[0]).unwrap_or(&line).split(|&byte| byte == 0);
        let argv = arguments.map(|argument| String::from_utf8_lossy(argument).into()).collect();
        Some((Self { pid, start_ticks, argv }, parent))
    }
}

/// The parent's pid and the start time. The name before them may hold spaces and brackets.
fn parse_stat(stat: &[u8]) -> Option<(i32, u64)> {
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let mut fields = str::from_utf8(after_name).ok()?.split_ascii_whitespace();
    Some((fields.nth(1)?.parse().ok()?, fields.nth(17)?.parse().ok()?))
}

#[derive(Clone, Debug, Default)]
pub struct Lineage {
    pub own: Process,
    /// It came from `fork` with no `exec`.
    pub forked: bool,
    /// Nearest first.
    pub ancestors: Vec<Process>,
    /// For a worker, the variables that the program it works for was started with.
    pub root_variables: Option<Variables>,
}

impl Lineage {
    /// `argv` is passed in because a process title may have overwritten the original.
    pub fn of_this_process(argv: Vec<String>, forked: bool) -> Self {
        let pid = std::process::id() as i32;
        let (own, mut parent) = Process::read(pid).unwrap_or((Process { pid, ..Process::default() }, 0));
        let mut lineage = Self { own: Process { argv, ..own }, forked, ..Self::default() };
        while let Some((process, next)) =
            Process::read(parent).filter(|_| lineage.ancestors.len() < MAX_ANCESTORS)
        {
            lineage.ancestors.push(process);
            parent = next;
        }
        let root = lineage.root().pid;
        if root != pid {
            lineage.root_variables =
                fs::read(format!("/proc/{root}/environ")).ok().map(|block| Variables::parse(&block));
        }
        lineage
    }

    pub(crate) fn is_worker(&self) -> bool {
        self.forked || command::is_worker(&self.own.argv)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Process> {
        std::iter::once(&self.own).chain(&self.ancestors)
    }

    /// The program that this process is, or is a worker of.
    pub(crate) fn root(&self) -> &Process {
        let mut root = &self.own;
        for parent in self.ancestors.iter().take_while(|_| self.is_worker()) {
            if root.argv != parent.argv && !command::is_worker(&root.argv) {
                break;
            }
            root = parent;
        }
        root
    }

    /// The process that started this one and its sibling ranks.
    pub(crate) fn launcher(&self) -> &Process {
        let first =
            |wanted: fn(&[String]) -> bool| self.ancestors.iter().find(|process| wanted(&process.argv));
        first(command::is_launcher)
            .or_else(|| first(|argv| !command::is_wrapper(argv)))
            .or(self.ancestors.last())
            .unwrap_or(&self.own)
    }
}

#[test]
fn stat_is_read_past_an_awkward_name() {
    let stat = b"41 (a) b (\xff c) S 7 41 41 0 -1 4194304 100 0 0 0 1 2 0 0 20 0 1 0 987654 1000 200";
    assert_eq!(parse_stat(stat), Some((7, 987654)));
}
