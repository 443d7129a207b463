//! The rank that a file's path tells, for files that do not hold it.

use std::path::Path;

use crate::Format;

/// Words that make `rank` some other number than the job's.
const QUALIFIERS: [&str; 9] = ["local", "node", "tp", "dp", "pp", "ep", "cp", "mp", "group"];

pub fn find(path: &Path, format: Format, world_size: Option<i32>) -> Option<(i32, &'static str)> {
    let path = std::path::absolute(path).ok()?;
    let name_of = |path: &Path| Some(path.file_name()?.to_string_lossy().to_ascii_lowercase());
    let (name, fits) = (name_of(&path)?, |rank: &i32| world_size.is_none_or(|size| *rank < size));
    let in_folder =
        |levels| path.ancestors().skip(1).take(levels).find_map(|folder| after_rank(&name_of(folder)?));
    // PyTorch appends a dump's rank to a prefix of the user's choice.
    let stem = name
        .split('.')
        .find(|part| part.contains(|c: char| c.is_ascii_digit()))
        .filter(|_| format == Format::FlightRecorder);
    let appended = stem
        .and_then(|stem| stem.rsplit(|c: char| !c.is_ascii_digit()).filter_map(leading_number).find(fits));
    let found = [
        (after_rank(&name), "file_name"),
        (beside_ascend_output(&path), "profiler_info"),
        (in_folder(1), "folder_name"),
        (appended, "file_name"),
        (in_folder(2), "folder_name"),
    ];
    found.into_iter().find_map(|(rank, source)| Some((rank.filter(fits)?, source)))
}

fn leading_number(text: &str) -> Option<i32> {
    let digits = text.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok().filter(|_| digits.len() <= 6)
}

fn after_rank(name: &str) -> Option<i32> {
    const SEPARATORS: [char; 5] = ['_', '-', ' ', '=', '.'];
    name.match_indices("rank").find_map(|(at, word)| {
        let last_word =
            |text: &'_ str| text.rsplit(|c: char| !c.is_ascii_alphabetic()).next().map(String::from);
        let is_own_word = matches!(last_word(&name[..at])?.as_str(), "" | "global" | "world");
        let is_qualified = QUALIFIERS.contains(&last_word(name[..at].trim_end_matches(SEPARATORS))?.as_str());
        leading_number(name[at + word.len()..].trim_start_matches(SEPARATORS))
            .filter(|_| is_own_word && !is_qualified)
    })
}

/// torch_npu writes `profiler_info_RANK.json` beside `ASCEND_PROFILER_OUTPUT`.
fn beside_ascend_output(path: &Path) -> Option<i32> {
    let output = path.parent().filter(|folder| folder.ends_with("ASCEND_PROFILER_OUTPUT"))?;
    let mut names = std::fs::read_dir(output.parent()?).ok()?.flatten().map(|entry| entry.file_name());
    names.find_map(|name| leading_number(name.to_str()?.strip_prefix("profiler_info_")?))
}

#[test]
fn only_the_jobs_rank_is_taken_from_a_path() {
    for (path, rank) in [
        ("/a/dp0_pp0_tp1_rank1.1750000000000001.pt.trace.json", Some(1)),
        ("/a/Rank 3 (copy).JSON", Some(3)),
        ("/a/tp_rank_1-global_rank_9.json", Some(9)),
        ("/a/rank-7/trace.json", Some(7)),
        ("/a/local_rank0.json", None),
        ("/a/frank2.json", None),
        ("/a/ranks8.json", None),
        ("/a/rank.1750000000000001.json", None),
        ("/a/node7_4411.async_llm.json", None),
    ] {
        assert_eq!(find(Path::new(path), Format::Chrome, None).map(|(rank, _)| rank), rank, "{path}");
    }
    for (path, rank) in [
        ("/a/run2_dump_14.pkl", 14),
        ("/rank1/dump_20250101_12", 1),
        ("/a/trace_0_pid44120", 0),
        ("/a/dump_3.pkl.1", 3),
    ] {
        assert_eq!(
            find(Path::new(path), Format::FlightRecorder, Some(16)).map(|(rank, _)| rank),
            Some(rank),
            "{path}"
        );
    }
}
