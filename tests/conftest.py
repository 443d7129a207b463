import functools
import re
import signal
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from ascend import building  # noqa: E402
from harness import Site  # noqa: E402
from rocm import Rocm  # noqa: E402
from s3 import Bucket, s3_server  # noqa: E402
from toolchain import APART, compile_c, nvidia, real  # noqa: E402

CUPTI_STRUCTS = {
    "KERNEL": "Kernel",
    "MEMCPY": "Memcpy",
    "MEMSET": "Memset",
    "PEER": "MemcpyPtoP",
    "DEVICE": "Device",
    "GRAPH": "GraphTrace",
}
OTHER_PYTHONS = ("3.9", "3.10", "3.12", "3.13", "3.14", "3.15")

# `nohup` and `&` ignore these, and the programs under test would inherit that. They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(site, s3_port):
    return Bucket(site, s3_port)


@pytest.fixture(params=["own", *(pytest.param(version, marks=pytest.mark.conda) for version in OTHER_PYTHONS)])
def python(request):
    return sys.executable if request.param == "own" else APART / f"python{request.param}" / "bin" / "python"


@pytest.fixture(params=["newest", pytest.param("oldest", marks=pytest.mark.frameworks)])
def pytorch(request):
    """A Python that has PyTorch."""
    return sys.executable if request.param == "newest" else APART / "torch-oldest" / "bin" / "python"


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    @functools.cache
    def build(source, *flags):
        return compile_c(source, tmp_path_factory.mktemp("build") / Path(source).stem, *flags)

    return build


@pytest.fixture(scope="session")
def script(build):
    """A program that does what its arguments say: see programs/script.c."""
    return build("programs/script.c")


@pytest.fixture(scope="session")
def standin_for(tmp_path_factory):
    """The stand-in libcupti for a release of CUDA."""

    @functools.cache
    def standin_for(release):
        # The real 13.5 answers nothing without a driver.
        helper = real("13.0" if release == "13.5" else release, "libcupti")
        flags = ["-shared", "-fPIC", f'-DREAL_CUPTI="{helper}"', *["-DOWN_WALK"] * (release == "13.5")]
        [header] = nvidia(release, "include/cupti_activity.h")
        for macro, struct in CUPTI_STRUCTS.items():
            versions = re.findall(rf"}} CUpti_Activity{struct}(\d*);", header.read_text())
            flags.append(f"-D{macro}=CUpti_Activity{struct}{max(versions, key=lambda version: int(version or 0))}")
        return compile_c("cupti/standin.c", tmp_path_factory.mktemp("cupti") / helper.name, *flags, release=release)

    return standin_for


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The variables that give a job the stand-ins for the driver and NVML."""
    folder = tmp_path_factory.mktemp("driver")
    for source, name in [("cuda/driver.c", "libcuda.so.1"), ("cuda/nvml.c", "libnvidia-ml.so.1")]:
        compile_c(
            source, folder / name, "-shared", "-fPIC", f"-Wl,-soname,{name},-Bsymbolic", "-Wno-deprecated-declarations"
        )
    return {"LD_LIBRARY_PATH": folder, "CUDA_VISIBLE_DEVICES": None}


@pytest.fixture(scope="session")
def with_cupti(driver, standin_for):
    """The same, with the stand-in CUPTI in use."""
    return {**driver, "STANDIN": standin_for("13.0"), "STANDIN_INJECTS": 1, "GPUTRACE_RECORD": "+kernels"}


@pytest.fixture(scope="session")
def rocm(tmp_path_factory):
    return Rocm(tmp_path_factory.mktemp)


@pytest.fixture(scope="session")
def hip(rocm):
    """The variables that give a job the stand-ins for HIP, rocprofiler-sdk, ROCm SMI, ROCTX and RCCL."""
    return rocm.install()


@pytest.fixture(scope="session")
def ascend(tmp_path_factory):
    """The variables that give a job the stand-ins for CANN."""
    folder = tmp_path_factory.mktemp("ascend")
    building.build_runtime(folder)
    for source, name in [("hccl.cc", "hccl"), ("mspti.c", "mspti"), ("dcmi.c", "dcmi")]:
        building.build(folder, source, name, "-lruntime")
    return {"LD_LIBRARY_PATH": folder, "LD_PRELOAD": "libmspti.so"}
