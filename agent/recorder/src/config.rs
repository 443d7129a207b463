//! The agent's `GPUTRACE_*` settings. A bad value gets one warning and the default.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::Collector;
use crate::ring::Layout;
use crate::stack::ReadStacks;
use crate::wanted::Wanted;

const MAX_LABEL_BYTES: usize = 4096;
const MAX_SHOWN_CHARS: usize = 80;

/// Numbers such as `0,2-5`. Unset means all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection(Option<Vec<RangeInclusive<i32>>>);

impl Selection {
    pub fn contains(&self, number: i32) -> bool {
        self.0.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(&number)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogTarget {
    Stderr,
    File(PathBuf),
}

#[derive(Clone)]
pub struct Config {
    /// `None` turns the agent off.
    pub collector: Option<Collector>,
    pub labels: BTreeMap<String, String>,
    /// `None` leaves it to the aggregator.
    pub summary: Option<bool>,
    pub wanted: Wanted,
    pub devices: Selection,
    pub ranks: Selection,
    pub stall: Duration,
    pub spool: Option<PathBuf>,
    pub spool_bytes: u64,
    pub rings: Option<PathBuf>,
    pub ring_bytes: Option<usize>,
    pub log: Option<LogTarget>,
    /// Whether to attach to a PyTorch newer than any known one.
    pub trust_pytorch: bool,
    pub cupti: Option<PathBuf>,
    pub sysfs: PathBuf,
    pub read_stacks: &'static [ReadStacks],
    /// Runs on the application thread whose event starts the agent.
    pub at_start: fn(),
    pub warnings: Vec<String>,
    /// Sources that are wanted but cannot be had, and why. They go to `gaps` if the process records.
    pub unavailable: Vec<(&'static str, String)>,
}

struct Reader {
    values: BTreeMap<Vec<u8>, OsString>,
    warnings: Vec<String>,
}

impl Reader {
    fn raw(&self, name: &str) -> Option<&OsStr> {
        self.values
            .get(name.as_bytes())
            .map(OsString::as_os_str)
            .filter(|value| !value.as_bytes().trim_ascii().is_empty())
    }

    fn parse<T>(&mut self, name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let text = self.raw(name)?.to_string_lossy().into_owned();
        let value = parse(text.trim());
        if value.is_none() {
            let shown: String = text.chars().take(MAX_SHOWN_CHARS).collect();
            self.warnings.push(format!("{name}={shown:?} is ignored: expected {expected}"));
        }
        value
    }

    /// Absolute, since the program may change folder.
    fn path(&self, name: &str) -> Option<PathBuf> {
        std::path::absolute(self.raw(name)?).ok()
    }

    fn collector(&mut self) -> Option<Collector> {
        let token = self.raw("GPUTRACE_TOKEN").map(|token| Collector::check_token(&token.to_string_lossy()));
        let token = token.and_then(|token| {
            token.map_err(|cause| self.warnings.push(format!("GPUTRACE_TOKEN is ignored: {cause}"))).ok()
        });
        let collector = self.parse("GPUTRACE_COLLECTOR", "host:port, so nothing is recorded", |text| {
            Collector::new(text, token.as_deref()).ok()
        });
        Some(collector?.trusting(self.path("GPUTRACE_CA")))
    }

    fn log(&self) -> Option<LogTarget> {
        match self.raw("GPUTRACE_LOG")?.as_bytes() {
            b"0" | b"off" | b"false" => None,
            value if value.contains(&b'/') => self.path("GPUTRACE_LOG").map(LogTarget::File),
            _ => Some(LogTarget::Stderr),
        }
    }
}

impl Config {
    pub fn from_environment() -> Self {
        let mut values = BTreeMap::new();
        gputrace_identity::for_each_variable(|name, value| {
            if name.starts_with(b"GPUTRACE_") {
                values.insert(name.into(), OsStr::from_bytes(value).into());
            }
        });
        Self::read(Reader { values, warnings: Vec::new() })
    }

    fn read(mut reader: Reader) -> Self {
        let detail = |text: &str| ["full", "summary"].contains(&text).then_some(text == "summary");
        let switch = |text: &str| ["0", "1"].contains(&text).then_some(text == "1");
        let ring_sizes = Layout::SMALLEST_EVENT_BYTES..=Layout::LARGEST_EVENT_BYTES;
        let ring_size =
            |text: &str| usize::try_from(size(text)?).ok().filter(|bytes| ring_sizes.contains(bytes));
        let spool_size = |text: &str| size(text).filter(|&bytes| bytes >= 64 << 10);
        let record = "+name and -name, as in -calls,+ranges";
        Self {
            collector: reader.collector(),
            labels: reader
                .parse("GPUTRACE_LABELS", "key=value,... in at most 4,096 bytes", labels)
                .unwrap_or_default(),
            summary: reader.parse("GPUTRACE_DETAIL", "full or summary", detail),
            wanted: reader
                .parse("GPUTRACE_RECORD", record, |text| Wanted::default().with(text))
                .unwrap_or_default(),
            devices: reader.parse("GPUTRACE_DEVICES", "numbers, as in 0,2-5", selection).unwrap_or_default(),
            ranks: reader.parse("GPUTRACE_RANKS", "numbers, as in 0,2-5", selection).unwrap_or_default(),
            stall: reader
                .parse("GPUTRACE_STALL", "a time, as in 5s", duration)
                .unwrap_or(Duration::from_secs(60)),
            spool: reader.path("GPUTRACE_SPOOL"),
            spool_bytes: reader
                .parse("GPUTRACE_SPOOL_SIZE", "a size from 64KiB", spool_size)
                .unwrap_or(256 << 20),
            rings: reader.path("GPUTRACE_RINGS"),
            ring_bytes: reader.parse("GPUTRACE_RING_SIZE", "a size from 1MiB to 16MiB", ring_size),
            log: reader.log(),
            trust_pytorch: reader.parse("GPUTRACE_TRUST_PYTORCH", "0 or 1", switch).unwrap_or(false),
            cupti: reader.path("GPUTRACE_CUPTI"),
            sysfs: reader.path("GPUTRACE_SYSFS").unwrap_or("/sys".into()),
            read_stacks: &[],
            at_start: || {},
            warnings: reader.warnings,
            unavailable: Vec::new(),
        }
    }
}

pub(crate) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn labels(text: &str) -> Option<BTreeMap<String, String>> {
    let pair = |item: &str| {
        let (key, value) = item.split_once('=').filter(|(key, _)| !key.is_empty())?;
        Some((key.trim().into(), value.trim().into()))
    };
    (text.len() <= MAX_LABEL_BYTES).then(|| items(text).map(pair).collect())?
}

fn selection(text: &str) -> Option<Selection> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
    };
    let ranges: Vec<_> = items(text).map(range).collect::<Option<_>>()?;
    (!ranges.is_empty()).then_some(Selection(Some(ranges)))
}

/// The number is above zero.
pub fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    Some((number.trim().parse().ok().filter(|&number| number > 0.0)?, unit.trim_end()))
}

pub fn duration(text: &str) -> Option<Duration> {
    let (number, unit) = number_and_unit(text)?;
    let units = [("ms", 0.001), ("", 1.0), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];
    Duration::try_from_secs_f64(number * units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit))?.1)
        .ok()
}

/// `K`, `KB` and `KiB` all mean 1,024.
pub fn size(text: &str) -> Option<u64> {
    let (number, unit) = number_and_unit(text)?;
    let unit = unit.to_ascii_lowercase();
    let prefix = unit.strip_suffix('b').unwrap_or(&unit);
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|&known| known == prefix.strip_suffix('i').unwrap_or(prefix))?;
    Some((number * 1024f64.powi(power as i32)) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(pairs: &[(&str, &str)]) -> Config {
        let values = pairs
            .iter()
            .map(|(name, value)| (format!("GPUTRACE_{name}").into_bytes(), value.into()))
            .collect();
        Config::read(Reader { values, warnings: Vec::new() })
    }

    #[test]
    fn good_values_are_read() {
        let config = config(&[
            ("LABELS", "team = vision, url=a=b,"),
            ("RECORD", "-calls, +ops,-memory"),
            ("RANKS", "0, 2-5"),
            ("STALL", "1.5m"),
            ("SPOOL_SIZE", "2 GiB"),
            ("RING_SIZE", "8M"),
            ("DETAIL", ""),
        ]);
        assert_eq!(config.warnings, [""; 0]);
        assert_eq!(serde_json::to_string(&config.labels).unwrap(), r#"{"team":"vision","url":"a=b"}"#);
        assert_eq!(
            config.wanted,
            Wanted {
                calls: false,
                memory: false,
                ops: true,
                cupti: true,
                plain_launches: false,
                ..Wanted::default()
            }
        );
        assert_eq!((0..7).filter(|&rank| config.ranks.contains(rank)).collect::<Vec<_>>(), [0, 2, 3, 4, 5]);
        assert_eq!(
            (config.stall.as_secs(), config.spool_bytes, config.ring_bytes),
            (90, 2 << 30, Some(8 << 20))
        );
    }

    #[test]
    fn each_prefix_of_a_size_is_a_power_of_1024() {
        for (power, prefix) in (1..).zip(["K", "m", "G", "T", "P"]) {
            let sizes = ["", "B", "iB"].map(|suffix| size(&format!("1.5{prefix}{suffix}")));
            assert_eq!(sizes, [Some(3 << (10 * power - 1)); 3]);
        }
    }

    #[test]
    fn each_bad_value_gets_one_line_that_names_it() {
        for (name, value) in [
            ("COLLECTOR", "a:b"),
            ("TOKEN", "s3cr\u{7}t"),
            ("LABELS", "team"),
            ("DETAIL", "all\n\u{1b}[2J"),
            ("RECORD", "+kernel"),
            ("RANKS", "5-2"),
            ("RANKS", "-1"),
            ("DEVICES", ","),
            ("STALL", "0s"),
            ("STALL", "99999999999999999999999h"),
            ("SPOOL_SIZE", "12 parsecs"),
            ("RING_SIZE", "1G"),
        ] {
            let [warning] = &config(&[(name, value)]).warnings[..] else { panic!("{name}={value}") };
            assert!(
                warning.contains(name) && !warning.contains(char::is_control) && !warning.contains("s3cr")
            );
        }
    }
}
