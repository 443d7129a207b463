"""The wheel and the tarball, each installed into a clean environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
from harness import BUILD, LIBRARY, PROGRAMS, ROOT, agent, faults, stop
from toolchain import TESTS, compile_c

# On one worker, which packs once.
pytestmark = pytest.mark.xdist_group("wheel")

RANGE = "import gputrace\nwith gputrace.range('x'): pass\n"
LOADED = "print(*{line.split(maxsplit=5)[5].strip() for line in open('/proc/self/maps') if 'libgputrace' in line})"


class Installed:
    def __init__(self, folder, *what, **variables):
        self.python, self.command = folder / "bin" / "python", folder / "bin" / "gputrace"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        pip = [
            sys.executable,
            "-m",
            "pip",
            "--python",
            self.python,
            "install",
            "--quiet",
            "--disable-pip-version-check",
        ]
        subprocess.run([*pip, *what], check=True, cwd=ROOT, env={**os.environ, **variables})
        [self.packages] = folder.glob("lib/*/site-packages")
        self.library = self.packages / "gputrace" / "lib" / LIBRARY.name


def pack(build, folder):
    return [
        Path(line) for line in subprocess.check_output([ROOT / "scripts" / "pack", build, folder], text=True).split()
    ]


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    return pack(BUILD, tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="session")
def installed(tmp_path_factory, packed):
    return Installed(tmp_path_factory.mktemp("venv") / "with a space", "--no-index", packed[0])


@pytest.fixture
def site(site):
    del site.environment["PYTHONPATH"]
    return site


def alone(port, rank=0, **variables):
    return agent(port, rank, **{"LD_PRELOAD": None, **variables})


def glibc_by_auditwheel(wheel):
    shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
    return int(
        re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', " ".join(shown.split()))[1]
    )


def finds_the_slow_rank(site, installed):
    """In a PyTorch job, by the variable alone."""
    server = site.start(installed.command, "serve", "--store", site.store, "--listen", "127.0.0.1:0")
    collector = server.stdout.readline().split()[-1]
    settings = {"GPUTRACE_COLLECTOR": collector, "PYTHONPATH": sysconfig.get_path("purelib")}
    site.call(installed.python, PROGRAMS / "faults.py", "slow", 30, env=settings)
    stop(server)
    report = json.loads(site.call(installed.command, "report", site.store, "--json").stdout)
    assert faults(report) == {"straggler": [2]}
    assert site.query("SELECT count(*), count(DISTINCT rank) FROM steps") == [(120, 4)]
    assert site.query("SELECT DISTINCT comm IS NULL OR seq IS NULL FROM collectives") == [(False,)]
    assert site.query("SELECT source, count(rank), bool_and(detail LIKE '%dlsym%') FROM gaps GROUP BY ALL") == [
        ("preload", 4, True)
    ]


def test_the_variable_alone_traces_a_pytorch_job(site, installed):
    finds_the_slow_rank(site, installed)


def test_without_the_variable_python_starts_as_before(site, installed):
    program = f"import os, sys; {LOADED}; print(sorted(sys.modules), sys.path, len(sys.meta_path), sorted(os.environ))"
    program += "; sys.stdout.flush(); os.system('env')"
    bare = site.folder / "bare"
    site.call(sys.executable, "-m", "venv", "--without-pip", bare)
    expected = site.call(bare / "bin" / "python", "-c", program, env={"GPUTRACE_COLLECTOR": ""})
    found = site.call(installed.python, "-c", program, env={"GPUTRACE_COLLECTOR": ""})
    assert found.stdout.replace(str(installed.python.parents[1]), str(bare)) == expected.stdout
    assert (found.stdout[0], found.stderr) == ("\n", "")


def test_with_the_variable_it_sleeps_until_the_first_event(site, installed):
    program = f"import os; {LOADED}; print(len(os.listdir('/proc/self/task')))"
    result = site.call(installed.python, "-c", program, env=alone(site.reserve_port()))
    assert (result.stdout, result.stderr) == (f"{installed.library}\n1\n", "")
    assert not site.rings.exists()


def test_children_are_traced_once_each_and_nothing_is_preloaded_into_them(site, installed, script):
    program = f"""
import gputrace, os, subprocess, sys
with gputrace.range("parent"):
    subprocess.run([sys.executable, "-c", {RANGE.replace("'x'", "'python'")!r}], env=os.environ.copy(), check=True)
    subprocess.run([{str(script)!r}, "range", "native"], check=True)
    assert b"LD_PRELOAD" not in subprocess.check_output("env")
if os.fork():
    os.wait()
else:
    with gputrace.range("forked"):
        pass
"""
    site.call(installed.python, "-c", program, env=alone(site.serve().port))
    rows = site.query("SELECT name, rank FROM ranges ORDER BY start_ns")
    assert rows == [("parent", 0), ("python", None), ("native", None), ("forked", None)]
    assert site.value("SELECT count(*) FROM processes") == 4


@pytest.mark.parametrize("other", ["LD_PRELOAD", "NVTX_INJECTION64_PATH"])
def test_a_process_has_one_agent_beside_another_copy(site, installed, other):
    settings = alone(site.serve().port, PYTHONPATH=sysconfig.get_path("purelib"), **{other: LIBRARY})
    result = site.call(installed.python, "-c", f"{RANGE}import nvtx; nvtx.mark('y'); {LOADED}", env=settings)
    assert result.stdout == f"{LIBRARY if other == 'LD_PRELOAD' else installed.library}\n"
    assert site.query("SELECT count(*), count(DISTINCT process) FROM ranges") == [(2, 1)]
    assert site.query("SELECT source FROM gaps") == ([] if other == "LD_PRELOAD" else [("preload",)])


def test_kernels_come_through_cupti_and_another_nccl_plugin_is_left_in_place(site, installed, with_cupti):
    (site.folder / ".nccl.conf").write_text("NCCL_PROFILER_PLUGIN=inspector\n")
    program = "import device, os; device.call('cuInit', 0); device.launch(device.function('gemm')); os.system('env')"
    result = site.call(
        installed.python, "-c", program, env=alone(site.serve().port, **with_cupti, PYTHONPATH=TESTS / "cuda")
    )
    assert "NCCL_PROFILER_PLUGIN" not in result.stdout
    assert site.query("SELECT k.name, c.name FROM kernels k JOIN calls c USING (correlation)") == [
        ("gemm", "cudaLaunchKernel")
    ]
    assert site.query("SELECT source FROM gaps ORDER BY ALL") == [("nccl",), ("preload",)]


def test_a_program_that_loads_the_driver_only_if_it_finds_none_still_gets_it(site, installed, driver):
    program = """
import ctypes
process = ctypes.CDLL(None)
print((process if hasattr(process, "cuInit") else ctypes.CDLL("libcuda.so.1")).cuInit(0))
"""
    assert site.call(installed.python, "-c", program, env=alone(site.reserve_port(), **driver)).stdout == "0\n"


def test_the_adapters_come_with_a_framework_that_does_not_announce_itself(site, installed):
    (site.folder / "jaxlib.py").touch()
    program = "import sys; print('_gputrace' in sys.modules); import jaxlib; print('_gputrace' in sys.modules)"
    assert site.call(installed.python, "-c", program, env=alone(site.reserve_port())).stdout == "False\nTrue\n"


def test_a_library_that_does_not_load_costs_one_line(site, installed):
    shutil.copy(installed.packages / "_gputrace_start.py", site.folder)
    result = site.call(installed.python, "-c", "print(1)", env=alone(site.reserve_port(), PYTHONPATH=site.folder))
    assert result.stdout == "1\n"
    assert re.fullmatch(r"gputrace: recording is off: .*libgputrace\.so: cannot open .*\n", result.stderr)


def test_run_finds_its_library_in_the_wheel_and_in_the_tarball(site, installed, packed):
    with tarfile.open(packed[1]) as archive:
        archive.extractall(site.folder, filter="data")
    [unpacked] = site.folder.glob("gputrace-*")
    assert (unpacked / "include" / "gputrace.h").is_file()
    places = [(installed.command, installed.library), (unpacked / "bin/gputrace", unpacked / "lib" / LIBRARY.name)]
    for command, library in places:
        result = site.call(command, "run", "--store", site.store, installed.python, "-c", RANGE + LOADED)
        assert result.stdout == f"{library}\n"
        assert library.with_name("libgputrace_rocprofiler.so").is_file()
    assert site.query("SELECT (SELECT count(*) FROM ranges), (SELECT count(*) FROM gaps)") == [(2, 0)]


def test_pip_installs_the_checkout(site):
    installed = Installed(site.folder / "venv", ".", GPUTRACE_WHEEL_FROM=str(BUILD))
    site.call(installed.command, "run", "--store", site.store, installed.python, "-c", RANGE)
    assert site.query("SELECT name FROM ranges") == [("x",)]
    version = site.call(installed.python, "-c", "from importlib.metadata import version; print(version('gputrace'))")
    assert site.gputrace("--version").stdout == f"gputrace {version.stdout}"


def test_the_tag_is_true_to_the_files(site, packed, monkeypatch):
    assert glibc_by_auditwheel(packed[0]) <= 28
    assert all("manylinux_2_28_" in file.name for file in packed)
    monkeypatch.syspath_prepend(ROOT / "python")
    from wheel_hook import platform_tag

    other = compile_c("programs/mark.c", site.folder / "libother.so", "-shared", "-fPIC")
    needy = compile_c("programs/mark.c", site.folder / "needy.so", "-shared", "-fPIC", "-Wl,--no-as-needed", other)
    assert platform_tag([LIBRARY, needy]) == f"linux_{os.uname().machine}"
    with pytest.raises(ValueError, match="is no program or library"):
        platform_tag([LIBRARY, ROOT / "README.md"])


@pytest.mark.compiles
@pytest.mark.timeout(7200)
def test_pip_builds_the_last_commit_from_git(site):
    finds_the_slow_rank(site, Installed(site.folder / "venv", f"git+file://{ROOT}", GPUTRACE_WHEEL_FROM=""))


def test_by_default_a_device_has_its_metrics_and_no_kernels(site, installed, with_cupti):
    program = "import device, time; device.call('cuInit', 0); device.launch(device.function('gemm')); time.sleep(1)"
    variables = {**with_cupti, "GPUTRACE_RECORD": None, "PYTHONPATH": TESTS / "cuda"}
    site.call(installed.python, "-c", program, env=alone(site.serve().port, **variables))
    assert site.query("SELECT DISTINCT device FROM metrics WHERE name = 'sm_clock_mhz'") == [(0,)]
    assert site.query("SELECT source FROM gaps") == [("preload",)]
    assert site.query("FROM kernels") == []
    assert site.report()["untimed"]["share"] == 1
