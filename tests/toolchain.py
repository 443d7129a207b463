"""Compiles the tests' C programs against the vendors' headers that scripts/test installs."""

import re
import subprocess
import sysconfig
from pathlib import Path

TESTS = Path(__file__).parent
# Or frameworks send statistics, and find their address by aiming a socket at a public one.
LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": 1,
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": 1,
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
}
APART = TESTS.parent / ".venv" / "apart"
WHEELS = Path(sysconfig.get_path("purelib")) / "nvidia"
CUDA = WHEELS / "cu13"


def nvidia(release, pattern):
    found = sorted(APART.glob(f"cuda{release}/lib/*/site-packages/nvidia/*/{pattern}"))
    assert found, f"no {pattern} for CUDA {release}: run scripts/test"
    return found


def real(release, name):
    [library] = nvidia(release, f"lib/{name}.so.{release[:2]}")
    return library


def symbols(library, pattern):
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return re.findall(rf" T ({pattern})$", listing, re.MULTILINE)


def compile_c(source, output, *flags, release="13.5"):
    includes = [f"-isystem{folder}" for folder in nvidia(release, "include")]
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-Wno-unused-result"]
    command = ["cc", "-O1", "-D_GNU_SOURCE", *warnings, *includes, TESTS / source, "-o", output, *flags]
    subprocess.run([*command, "-pthread", "-ldl"], check=True)
    return output
