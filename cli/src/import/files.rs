//! The files that some paths stand for, and the job's name that they suggest.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gputrace_schema::JobName;
use walkdir::{DirEntry, WalkDir};

const EXTENSIONS: [&str; 11] =
    ["gz", "zst", "zstd", "json", "trace", "pt", "sqlite", "sqlite3", "db", "pkl", "pickle"];

pub struct Input {
    pub path: PathBuf,
    pub bytes: u64,
    /// On the command line, and not only found in a folder.
    pub is_named: bool,
}

/// Hidden files are an editor's or macOS's, and a store may lie among the traces.
fn is_wanted(entry: &DirEntry) -> bool {
    let is_store = || entry.file_type().is_dir() && entry.path().join("_gputrace").is_dir();
    let name = entry.file_name().as_bytes();
    entry.depth() == 0 || !(name.starts_with(b".") || name == b"__MACOSX" || is_store())
}

/// In order of name, with a line for each path that cannot be read.
pub fn find(paths: &[PathBuf]) -> (Vec<Input>, Vec<String>) {
    let (mut inputs, mut problems) = (Vec::new(), Vec::new());
    let walk =
        |path| WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_wanted);
    for entry in paths.iter().flat_map(walk) {
        match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
            // A pipe is read only if it was named: one in a folder may never end.
            Ok((found, entry)) if found.is_file() || (entry.depth() == 0 && !found.is_dir()) => {
                inputs.push(Input {
                    is_named: entry.depth() == 0,
                    bytes: found.len(),
                    path: entry.into_path(),
                });
            }
            Ok(_) => {}
            Err(error) if error.loop_ancestor().is_some() => {}
            Err(error) => {
                let cause = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                problems.push(format!(
                    "{}: cannot be read: {cause}",
                    error.path().unwrap_or(Path::new("")).display()
                ));
            }
        }
    }
    (inputs, problems)
}

/// One path's own name, or that of the folder that several share.
pub fn job_name(paths: &[PathBuf]) -> JobName {
    let whole = |path: &PathBuf| match path.file_name() {
        Some(_) => std::path::absolute(path).ok(),
        None => path.canonicalize().ok(),
    };
    let paths: Vec<_> = paths.iter().filter_map(whole).collect();
    let shared = paths
        .first()
        .and_then(|first| first.ancestors().find(|folder| paths.iter().all(|path| path.starts_with(folder))));
    let mut name = shared.and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned();
    while let Some((stem, _)) =
        name.rsplit_once('.').filter(|(_, extension)| EXTENSIONS.contains(&&*extension.to_ascii_lowercase()))
    {
        name.truncate(stem.len());
    }
    let name = name.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
    JobName::sanitize(if name.is_empty() { "import" } else { name })
}
