"""Compiles the tests' C programs against the vendors' headers that scripts/test installs."""

import subprocess
from pathlib import Path

TESTS = Path(__file__).parent
APART = TESTS.parent / ".venv" / "apart"


def nvidia(major, pattern):
    found = sorted(APART.glob(f"cuda{major}/lib/*/site-packages/nvidia/*/{pattern}"))
    assert found, f"no {pattern} for CUDA {major}: run scripts/test"
    return found


def compile_c(source, output, *flags, major=13):
    includes = [f"-isystem{folder}" for folder in nvidia(major, "include")]
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-Wno-unused-result"]
    command = ["cc", "-O1", "-D_GNU_SOURCE", *warnings, *includes, TESTS / source, "-o", output, *flags]
    subprocess.run([*command, "-pthread", "-ldl"], check=True)
    return output
