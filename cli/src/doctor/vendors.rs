//! Each vendor's driver, and the libraries that give device times and collectives.

use std::path::{Path, PathBuf};

use gputrace_recorder::Config;

use super::libraries::{Libraries, version_in_name, version_of_wheel};
use super::{Check, variable};

const FIRST_NCCL_WITH_PLUGIN: [u32; 2] = [2, 27];
const ROCPROFILER_ENTRY: &str = "libgputrace_rocprofiler.so";

/// `library` is the agent's.
pub fn check(config: &Config, library: Option<&Path>) -> Vec<Check> {
    let all = Libraries::list();
    let found = [nvidia(&all, config), amd(&all, library), ascend(&all)];
    let mut checks = Vec::from_iter(found.into_iter().flatten().flatten());
    if checks.is_empty() {
        let summary =
            "no NVIDIA, AMD or Ascend driver is here; steps, ranges, stacks and Gloo's collectives need none";
        checks.push(Check::note("driver", summary));
    }
    checks
}

fn present(name: &'static str, path: &Path) -> Check {
    Check::ok(name, path.display().to_string())
}

fn nvidia(all: &Libraries, config: &Config) -> Option<Vec<Check>> {
    let driver = match all.find("libcuda.so.1") {
        Some(path) => Check::ok("driver", format!("NVIDIA, {}", path.display())),
        None if Path::new("/dev/nvidiactl").exists() => Check::warning(
            "driver",
            "there is an NVIDIA device, but no libcuda.so.1",
            "put the driver's libraries on the library path; in a container, use NVIDIA's runtime",
        ),
        None => return None,
    };
    let nvml = all.find("libnvidia-ml.so.1").map_or_else(
        || {
            let fix = "in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES";
            Check::warning("nvml", "there is no libnvidia-ml.so.1, so devices would have no metrics", fix)
        },
        |path| present("nvml", &path),
    );
    Some(vec![driver, cupti(all, config), nccl(all), nvml])
}

fn cupti(all: &Libraries, config: &Config) -> Check {
    let missing = |cause: String, fix: &str| match config.wanted.cupti {
        true => Check::warning("cupti", format!("{cause}, so kernels would not be timed"), fix),
        false => Check::note("cupti", format!("{cause}, so +kernels would not work; for that, {fix}")),
    };
    let install =
        "install the CUPTI of the job's CUDA (pip install nvidia-cuda-cupti), or set GPUTRACE_CUPTI to one";
    let usable = || all.find("libcupti.so.13").or_else(|| all.find("libcupti.so.12"));
    match &config.cupti {
        _ if !config.wanted.kernels => Check::note("cupti", "GPUTRACE_RECORD does without it"),
        Some(path) if !path.is_file() => {
            missing(format!("GPUTRACE_CUPTI names {path:?}, which is no file"), "correct or unset it")
        }
        named => match (named.clone().or_else(usable), all.find("libcupti.so")) {
            (Some(path), _) if config.wanted.cupti => present("cupti", &path),
            (Some(path), _) => {
                Check::ok("cupti", format!("{}, for GPUTRACE_RECORD=+kernels", path.display()))
            }
            (None, Some(other)) => missing(format!("{} is not of CUDA 12 or 13", other.display()), install),
            (None, None) => missing("there is no libcupti".into(), install),
        },
    }
}

fn nccl(all: &Libraries) -> Check {
    let Some(path) = all.find("libnccl.so.2") else {
        return Check::note(
            "nccl",
            "there is no libnccl.so.2; one that is linked into the job needs to be 2.27 or later",
        );
    };
    let version = version_of_wheel(&path, "nvidia_nccl").unwrap_or_else(|| version_in_name(&path));
    let (text, path) = (Vec::from_iter(version.iter().map(u32::to_string)).join("."), path.display());
    match version.first_chunk() {
        None => Check::note("nccl", format!("{path}, of no known version; it needs to be 2.27 or later")),
        Some(&found) if found < FIRST_NCCL_WITH_PLUGIN => Check::warning(
            "nccl",
            format!("{path} is {text}, so collectives would have no communicator and no device times"),
            "use NCCL 2.27 or later, as PyTorch has from 2.8 on",
        ),
        Some(_) => Check::ok("nccl", format!("{text}, {path}")),
    }
}

fn amd(all: &Libraries, library: Option<&Path>) -> Option<Vec<Check>> {
    let runtime = all.find("libamdhip64.so")?;
    let summary = format!("AMD, {}", runtime.display());
    let driver = match Path::new("/dev/kfd").exists() {
        true => Check::ok("driver", summary),
        false => Check::note("driver", format!("{summary}, but there is no /dev/kfd, and so no device")),
    };
    let entry =
        library.and_then(|library| Some(library.canonicalize().ok()?.with_file_name(ROCPROFILER_ENTRY)));
    let timer = match (all.find("librocprofiler-sdk.so"), all.find("libroctracer64.so")) {
        (Some(_), _) if entry.as_ref().is_some_and(|entry| !entry.is_file()) => Check::warning(
            "rocm",
            format!("{ROCPROFILER_ENTRY} is not beside the agent, so rocprofiler-sdk cannot be used"),
            "copy it from the wheel or tarball into the folder of libgputrace.so",
        ),
        (Some(path), _) | (None, Some(path)) => present("rocm", &path),
        (None, None) => Check::warning(
            "rocm",
            "there is neither rocprofiler-sdk nor roctracer, so kernels would not be timed",
            "install ROCm's rocprofiler-sdk beside the HIP runtime",
        ),
    };
    Some(vec![driver, timer])
}

fn ascend(all: &Libraries) -> Option<Vec<Check>> {
    let driver = Check::ok("driver", format!("Ascend, {}", all.find("libascend_hal.so")?.display()));
    let is_preloaded = variable("LD_PRELOAD").is_some_and(|list| list.to_string_lossy().contains("libmspti"));
    let mspti = match is_preloaded {
        true => Check::ok("mspti", "it is in LD_PRELOAD"),
        false => {
            let path = all.find("libmspti.so").unwrap_or(PathBuf::from("CANN's libmspti.so"));
            let summary = "libmspti.so is not in LD_PRELOAD, so kernels would not be timed";
            Check::warning("mspti", summary, format!("add {} to LD_PRELOAD", path.display()))
        }
    };
    Some(vec![driver, mspti])
}
