"""`gputrace doctor`, and what all commands have in common: help, completions, colour and closed pipes."""

import contextlib
import json
import os
import pty
import re
import shutil
import subprocess

import pytest
from harness import GPUTRACE, LIBRARY, finish
from test_service import make_certificate, serve, tls
from traces import data_parallel


def doctor(site, status=0, command=GPUTRACE, **env):
    """Its checks by name. The text must say the same."""
    # With no Python on the path, the tests' own CUDA wheels are not found.
    env = {"PATH": site.folder / "bin", **env}
    answer = json.loads(site.call(command, "doctor", "--json", env=env, status=status).stdout)
    text = site.call(command, "doctor", env=env, status=status).stdout
    assert answer["ok"] == (status == 0)
    assert "\x1b" not in text
    checks = {"all": answer}
    for check in answer["checks"]:
        assert re.search(rf"^{check['status']} +{check['name']} ", text, re.MULTILINE | re.IGNORECASE)
        assert (check["status"] in ("warning", "error")) == (f"Do: {check['fix']}" in text)
        checks.setdefault(check["name"], []).append((check["status"], check["summary"], check["fix"]))
    return checks


def has(checks, name, status, *texts):
    return any(
        found == status and all(text in f"{summary} {fix}" for text in texts) for found, summary, fix in checks[name]
    )


def test_a_sound_host_has_no_error_and_nothing_is_left_behind(site):
    server = site.serve(env={"GPUTRACE_TOKEN": "right"})
    slurm = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 2, "SLURM_STEP_NUM_TASKS": 4}
    checks = doctor(site, GPUTRACE_COLLECTOR=f"127.0.0.1:{server.port}", GPUTRACE_TOKEN="right", **slurm)
    assert {checks[name][0][0] for name in ("library", "system", "settings", "collector", "spool", "rings")} == {"ok"}
    assert checks["all"]["library"] == str(LIBRARY)
    assert checks["all"]["identity"] == json.loads(site.gputrace("identify", "--json", env=slurm).stdout)
    assert has(checks, "identity", "ok", "rank 2 of 4 (by slurm) of job slurm-7")
    assert (site.jobs(), [*site.rings.glob("*/*"), *site.spool.glob("*/*")]) == ([], [])
    assert has(doctor(site), "collector", "note", "GPUTRACE_COLLECTOR is not set")


def test_a_collector_that_would_take_nothing_is_an_error(site):
    waiting = site.start(GPUTRACE, "doctor", env={"GPUTRACE_COLLECTOR": f"127.0.0.1:{site.reserve_port(backlog=4)}"})
    guarded = f"127.0.0.1:{site.serve(env={'GPUTRACE_TOKEN': 'right'}).port}"
    for collector, token, texts in [
        (guarded, "s3cret", ["token is missing or wrong", "set GPUTRACE_TOKEN"]),
        (guarded, None, ["token is missing or wrong"]),
        (f"127.0.0.1:{site.reserve_port()}", None, ["refused", "check that `gputrace serve` listens"]),
        ("a b", None, ["expected"]),
    ]:
        checks = doctor(site, 1, GPUTRACE_COLLECTOR=collector, GPUTRACE_TOKEN=token)
        assert has(checks, "collector", "error", *texts)
        assert "s3cret" not in str(checks)
    assert "it does not answer" in finish(waiting, 1).stdout


def test_a_collector_with_tls_needs_its_authority(site):
    folder = make_certificate(site.folder)
    secure = {"GPUTRACE_COLLECTOR": f"https://127.0.0.1:{serve(site, *tls(folder)).port}"}
    assert has(doctor(site, **secure, GPUTRACE_CA=folder / "ca.pem"), "collector", "ok", "https://127.0.0.1")
    assert has(doctor(site, 1, **secure), "collector", "error", "certificate", "set GPUTRACE_CA")


def test_bad_settings_folders_and_other_tools_are_named(site):
    (site.folder / "file").touch()
    (site.folder / ".nccl.conf").write_text("NCCL_PROFILER_PLUGIN=inspector\n")
    settings = {"GPUTRACE_STALL": "soon", "GPUTRACE_SPOOL": "file", "GPUTRACE_RINGS": "file"}
    tools = {"NVTX_INJECTION64_PATH": "/x\x1b[2J.so", "CUDA_INJECTION64_PATH": LIBRARY, "NSYS_PROFILING_SESSION_ID": 1}
    checks = doctor(site, **settings, **tools)
    assert has(checks, "settings", "warning", 'GPUTRACE_STALL="soon"')
    assert has(checks, "spool", "warning", "cannot use", "set GPUTRACE_SPOOL")
    assert has(checks, "rings", "warning", "cannot use", "set GPUTRACE_RINGS")
    assert [summary.split(", so ")[0] for _, summary, _ in checks["tools"]] == [
        'NVTX_INJECTION64_PATH names "/x\\u{1b}[2J.so"',
        "this runs under Nsight Systems",
        f"{site.folder}/.nccl.conf names another NCCL_PROFILER_PLUGIN",
    ]
    assert has(doctor(site, GPUTRACE_SPOOL_SIZE="9999999G"), "spool", "warning", "each rank may keep")


@pytest.mark.parametrize("content", [None, b"", LIBRARY.read_bytes()[:20_000]], ids=["absent", "empty", "cut"])
def test_a_missing_or_damaged_library_is_an_error(site, content):
    command = shutil.copy(GPUTRACE, site.folder)
    if content is not None:
        (site.folder / LIBRARY.name).write_bytes(content)
    assert has(doctor(site, 1, command), "library", "error", "is not in" if content is None else "does not load")


def test_vendors_libraries_are_found_and_never_opened(site):
    """They are pipes, which would block whoever opened them."""

    def install(*names):
        for name in names:
            (site.folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.mkfifo(site.folder / name)
        return doctor(site, LD_LIBRARY_PATH=site.folder / "driver")

    wheels = "lib/python3.12/site-packages"
    (site.folder / "bin").mkdir()
    (site.folder / "bin" / "python3").touch()
    old = f"{wheels}/nvidia_nccl_cu12-2.21.5.dist-info"
    checks = install("driver/libcuda.so.1", f"{wheels}/nvidia/nccl/lib/libnccl.so.2", old)
    assert has(checks, "driver", "ok", f"NVIDIA, {site.folder}/driver/libcuda.so.1")
    assert has(checks, "nccl", "warning", "is 2.21.5", "2.27 or later")
    for record, level in [("", "note"), ("+kernels", "warning")]:
        checks = doctor(site, LD_LIBRARY_PATH="driver", GPUTRACE_CUPTI="/no/such", GPUTRACE_RECORD=record)
        assert has(checks, "cupti", level, "is no file")

    names = ["libnccl.so.2.28.9", "libnvidia-ml.so.1", "libamdhip64.so.6", "libroctracer64.so.4", "libascend_hal.so"]
    checks = install(f"{wheels}/nvidia/cu13/lib/libcupti.so.13", *(f"driver/{name}" for name in names))
    assert has(checks, "cupti", "ok", "cu13/lib/libcupti.so.13")
    assert has(checks, "nccl", "ok", "2.28.9, ")
    assert has(checks, "nvml", "ok")
    assert has(checks, "rocm", "ok")
    assert has(checks, "mspti", "warning", "to LD_PRELOAD")


def commands(site):
    listing = site.gputrace("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    return [name for name in re.findall(r"^  (\w+)", listing, re.MULTILINE) if name != "help"]


def test_each_commands_help_has_an_example_with_options_that_exist(site):
    assert {"run", "export", "doctor"} < set(commands(site))
    for command in commands(site):
        usage, examples = re.split(r"^Examples?:$", site.gputrace(command, "--help").stdout, flags=re.MULTILINE)
        own = re.findall(rf"gputrace {command}\b((?:(?! -- | && | \| ).)*)", examples)
        assert own, command
        assert all(option in usage for words in own for option in re.findall(r"--[\w-]+", words)), command


def test_bash_completes_commands_and_options(site):
    def complete(*words):
        script = 'source <("$0" completions bash); COMP_WORDS=(gputrace "$@"); COMP_CWORD=$#; '
        script += '_gputrace gputrace "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"'
        return site.call("bash", "-c", script, GPUTRACE, *words).stdout.split()

    assert complete("exp") == ["export"]
    assert complete("export", "--ra") == ["--ranks"]
    for shell in ("zsh", "fish"):
        assert "doctor" in site.gputrace("completions", shell).stdout


def readers(site):
    """Command lines that print."""
    site.load(data_parallel(site.folder / "job", lambda rank, _: 3000 if rank else 1000, steps=3))
    store = ["--store", site.store]
    return [
        *([command, *store] for command in ("report", "clocks", "jobs", "recover")),
        *(["export", *store, "-o", "-", "--format", form] for form in ("json", "json.gz", "pftrace")),
        *(["diff", *store, "rank=0", "rank=1"], ["import", *store, "job"], ["report", *store, "--json"]),
        *(["identify"], ["doctor"], ["completions", "zsh"], ["objects", LIBRARY, "--json"], ["--help"], ["--version"]),
    ]


def test_a_closed_pipe_is_no_error(site):
    reader, writer = os.pipe()
    os.close(reader)
    for words in readers(site):
        options = {"env": site.environment, "cwd": site.folder, "stderr": subprocess.PIPE, "text": True}
        usual = subprocess.run([GPUTRACE, *words], stdout=subprocess.DEVNULL, **options)
        closed = subprocess.run([GPUTRACE, *words], stdout=writer, **options)
        assert closed.returncode == usual.returncode == 0, words
        assert closed.stderr in ("", usual.stderr), words
    os.close(writer)


def on_a_terminal(site, words, **env):
    ours, theirs = pty.openpty()
    options = {"env": {**site.environment, "TERM": "xterm", **env}, "cwd": site.folder}
    output = b""
    with subprocess.Popen([GPUTRACE, *words], stdout=theirs, stderr=theirs, **options):
        os.close(theirs)
        # That is how a terminal ends.
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                output += chunk
    os.close(ours)
    return output


def test_no_color_is_obeyed(site):
    style = re.compile(rb"\x1b\[[\d;]*m")
    assert style.search(on_a_terminal(site, ["--help"]))
    for words in [["report", "--nonsense"], *(words for words in readers(site) if words[0] != "export")]:
        assert not style.search(on_a_terminal(site, words, NO_COLOR="1")), words
