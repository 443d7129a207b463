"""`gputrace objects`, on what the real nvcc builds, against cuobjdump."""

import filecmp
import hashlib
import json
import re
import shutil
import struct
import subprocess

import pytest
from harness import GPUTRACE, finish
from toolchain import CUDA, TESTS, WHEELS, nvidia

KERNELS = TESTS / "objects" / "kernels.cu"
MAIN = TESTS / "objects" / "main.cu"
DEMANGLED = {
    "plain",
    "with_stack(int*)",
    "void tiles::reverse<float, 256>(float*)",
    "void tiles::reverse<double, 1024>(double*)",
}
SMALL_PTX = ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry first()\n{\n\tret;\n}\n"
FIRST_ENTRY = 16


def cuda(site, tool, *arguments):
    return site.call(CUDA / "bin" / tool, *arguments).stdout


def resource_usage(site, path):
    """For each cubin, the figures of each kernel. Only kernels have a bank of parameters."""
    figures = r" Function (\S+):\n  REG:(\d+) STACK:(\w+) SHARED:(\d+) LOCAL:(\d+) .*CONSTANT\[0\]:(\d+)"
    return [
        {name: [None if n == "UNKNOWN" else int(n) for n in rest] for name, *rest in re.findall(figures, cubin)}
        for cubin in cuda(site, "cuobjdump", "-res-usage", path).split("Resource usage:")[1:]
    ]


def assert_agrees(site, path):
    """Every cubin has the bytes, the architecture and the figures that cuobjdump gives it."""
    path, ours, theirs = site.folder / path, site.folder / "ours", site.folder / "theirs"
    theirs.mkdir()
    try:
        objects = site.objects(path, "--extract", ours)
        assert {file.name for file in ours.iterdir()} == {f"{it['sha256']}.{it['kind']}" for it in objects}
        cubins = [it for it in objects if it["kind"] == "cubin"]
        extract = [CUDA / "bin" / "cuobjdump", "-xelf", "all", path]
        names = re.findall(r"Extracting ELF file +\d+: (.+)", subprocess.check_output(extract, cwd=theirs, text=True))
        assert len(cubins) == len(names) > 0
        for cubin, name in zip(cubins, names):
            assert filecmp.cmp(ours / f"{cubin['sha256']}.cubin", theirs / name, shallow=False), name
            assert cubin["bytes"] == (theirs / name).stat().st_size
            # cuobjdump leaves a family's suffix out of a cubin's name.
            assert name.endswith(f".{cubin['arch'].removesuffix('f')}.cubin")
    finally:
        # For NCCL they hold 2 GB.
        shutil.rmtree(ours, ignore_errors=True)
        shutil.rmtree(theirs)
    fields = ["registers", "stack_bytes", "shared_bytes", "local_bytes", "constant_bytes"]
    figures = [{kernel["name"]: [kernel[field] for field in fields] for kernel in it["kernels"]} for it in cubins]
    assert figures == resource_usage(site, path)
    assert any(figures)
    return objects


def pack(site, *images, compress=False):
    """A fatbin of files that exist, each given with its kind and its architecture's number."""
    options = [f"--image3=kind={kind},sm={number},file={file}" for kind, number, file in images]
    cuda(site, "fatbinary", "--create=packed", "-64", "--compress-all" if compress else "--compress=false", *options)
    return site.folder / "packed"


@pytest.fixture
def small(site):
    """A PTX file, and its cubin."""
    (site.folder / "small.ptx").write_text(SMALL_PTX)
    cuda(site, "ptxas", "-arch=sm_80", "small.ptx", "-o", "small.cubin")
    return site.folder / "small.ptx", site.folder / "small.cubin"


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("none", None), ("speed", "lz4"), ("default", "zstd"), ("balance", "zstd"), ("size", "zstd")],
)
def test_each_compression_mode(site, mode, compression):
    options = [f"--compress-mode={mode}", *(["-Xfatbin", "-compress-all"] if compression else [])]
    cuda(site, "nvcc", "-fatbin", "-arch=sm_90", *options, KERNELS, "-o", "built")
    objects = {it["kind"]: it for it in assert_agrees(site, "built")}
    for it in objects.values():
        assert (it["arch"], it["compression"]) == ("sm_90", compression)
        assert {kernel["demangled"] for kernel in it["kernels"]} == DEMANGLED
    cuda(site, "cuobjdump", "-xptx", "all", "built")
    [text] = [file.read_bytes() for file in site.folder.glob("*.ptx")]
    assert objects["ptx"]["sha256"] == hashlib.sha256(text).hexdigest()
    assert f".version {objects['ptx']['version']}\n.target {objects['ptx']['target']}\n".encode() in text


def test_suffixes_in_a_fatbin_and_in_bare_cubins(site):
    targets = [f"-gencode=arch=compute_{it},code=[sm_{it},compute_{it}]" for it in ("90a", "100f", "120a")]
    cuda(site, "nvcc", "-fatbin", *targets, KERNELS, "-o", "built")
    objects = assert_agrees(site, "built")
    assert [it["arch"] for it in objects] == re.findall(r"arch = (\S+)", cuda(site, "cuobjdump", "built"))
    site.gputrace("objects", "built", "--extract", "bare")
    for it in objects:
        [bare] = site.objects(f"bare/{it['sha256']}.{it['kind']}")
        arch = it["arch"].removesuffix("f") if it["kind"] == "cubin" else it["arch"]
        assert bare == {**it, "arch": arch, "offset": 0, "compression": None}


@pytest.mark.parametrize("arch", ["sm_52", "sm_90a", "sm_100", "sm_100a"])
def test_cubins_of_cuda_12(site, small, arch):
    [ptxas] = nvidia("12.9", "bin/ptxas")
    small[0].write_text(SMALL_PTX.replace("8.0", "8.8").replace("sm_80", arch))
    site.call(ptxas, f"-arch={arch}", small[0], "-o", "old.cubin")
    assert [it["arch"] for it in assert_agrees(site, "old.cubin")] == [arch]


def test_object_files_archives_and_programs(site):
    cuda(site, "nvcc", "-c", "-arch=sm_80", "-G", KERNELS, MAIN)
    cuda(site, "nvcc", "-arch=sm_80", "-cudadevrt=none", f"-L{CUDA / 'lib'}", "kernels.o", "main.o", "-o", "program")
    site.call("ar", "rc", "both.a", "kernels.o", "main.o")
    units = [it["sha256"] for name in ("kernels.o", "main.o") for it in assert_agrees(site, name)]
    assert [it["sha256"] for it in site.objects("both.a")] == units
    assert set(units) <= {it["sha256"] for it in assert_agrees(site, "program")}


def test_relocatable_code_before_and_after_linking(site):
    cuda(site, "nvcc", "-dc", "-arch=sm_90", KERNELS, MAIN)
    cuda(site, "nvcc", "-arch=sm_90", f"-L{CUDA / 'lib'}", "kernels.o", "main.o", "-o", "program")
    inputs = {it["sha256"] for name in ("kernels.o", "main.o") for it in assert_agrees(site, name)}
    [linked] = assert_agrees(site, "program")
    assert [kernel["demangled"] for kernel in linked["kernels"] if kernel["stack_bytes"] is None] == ["recursive(int*)"]
    assert {it["sha256"] for it in site.objects("program", "--all")} == {linked["sha256"], *inputs}
    assert "--all adds the 4 relocatable objects" in site.gputrace("objects", "program").stderr


def test_link_time_ir_is_mentioned(site):
    cuda(site, "nvcc", "-fatbin", "-rdc=true", "-gencode=arch=compute_90,code=lto_90", MAIN, "-o", "built")
    result = site.gputrace("objects", "built", "--json")
    assert json.loads(result.stdout) == []
    assert "1 entry of link-time IR" in result.stderr


def test_nccl(site):
    library = WHEELS / "nccl" / "lib" / "libnccl.so.2"
    objects = assert_agrees(site, library)
    _, *rows, summary = site.gputrace("objects", library).stdout.splitlines()
    assert [row.split()[:2] for row in rows] == [[it["kind"], it["arch"]] for it in objects]
    assert summary.endswith("--kernels shows their kernels")


def test_a_real_archive(site):
    assert_agrees(site, CUDA / "lib" / "libcudadevrt.a")


@pytest.mark.parametrize("compress", [False, True])
def test_padding_does_not_change_the_hash(site, small, compress):
    cubin = small[1].read_bytes()
    small[1].write_bytes(cubin + bytes(3))
    [packed] = assert_agrees(site, pack(site, ("elf", 80, small[1]), compress=compress))
    assert packed["sha256"] == site.objects(small[1])[0]["sha256"] == hashlib.sha256(cubin).hexdigest()


def test_text_shows_each_kernels_figures(site):
    cuda(site, "nvcc", "-cubin", "-arch=sm_80", KERNELS, "-o", "built")
    [cubin] = site.objects("built")
    _, header, *rows, _, summary = site.gputrace("objects", "built").stdout.splitlines()
    assert (header.split(), summary) == (["REGISTERS", "SHARED", "LOCAL", "STACK", "KERNEL"], "1 cubin (sm_80)")
    fields = ["registers", "shared_bytes", "local_bytes", "stack_bytes"]
    expected = [[*(f"{kernel[field]:,}" for field in fields), kernel["demangled"]] for kernel in cubin["kernels"]]
    assert [row.split(maxsplit=4) for row in rows] == expected


def test_ptx_as_windows_saves_it_and_from_a_pipe(site):
    text = "\ufeff// Größe\r\n/* .entry no() {} */\r\n" + SMALL_PTX.replace("\n", "\r\n")
    (site.folder / "Kernel (copy).TXT").write_bytes(text.encode())
    [ptx] = site.objects("Kernel (copy).TXT")
    assert (ptx["arch"], ptx["version"], [kernel["name"] for kernel in ptx["kernels"]]) == ("sm_80", "8.0", ["first"])
    assert json.loads(finish(site.start(GPUTRACE, "objects", "/dev/stdin", "--json"), stdin=text).stdout) == [ptx]


def test_names_stay_text(site, small):
    small[1].write_bytes(small[1].read_bytes().replace(b"first", b"../\x1bc"))
    result = site.gputrace("objects", small[1], "--extract", "out")
    assert "../?c" in result.stdout
    assert "\x1b" not in result.stdout
    assert [file.stem for file in (site.folder / "out").iterdir()] == [
        hashlib.sha256(small[1].read_bytes()).hexdigest()
    ]


@pytest.mark.parametrize(
    ("field", "message"),
    [(0, "kind, 0xffff, is unknown"), (60, "over the bound of 1024 MiB"), (64, "data is damaged")],
)
def test_a_damaged_entry_is_reported_and_the_rest_is_read(site, small, field, message):
    path = pack(site, ("elf", 80, small[1]), ("ptx", 80, small[0]), compress=True)
    whole, damaged = site.objects(path), bytearray(path.read_bytes())
    struct.pack_into("<H", damaged, FIRST_ENTRY + field, 0xFFFF)
    path.write_bytes(damaged)
    result = site.gputrace("objects", path, "--json", status=1)
    assert json.loads(result.stdout) == whole[1:] != []
    assert re.fullmatch(f"gputrace: {path}: at offset {FIRST_ENTRY:#x}: .*{message}.*\n", result.stderr)


def test_cut_off_files(site, small):
    archive = CUDA / "lib" / "libcudadevrt.a"
    whole = site.objects(archive)
    (site.folder / "cut.a").write_bytes(archive.read_bytes()[: whole[2]["offset"] + 100])
    assert site.objects("cut.a", status=1) == whole[:2]
    for path in (site.folder / "cut.a", *small):
        path.write_bytes(path.read_bytes()[:-3])
        assert "cut off" in site.gputrace("objects", path, status=1).stderr


def test_files_without_device_code(site):
    result = site.gputrace("objects", GPUTRACE, "--json")
    assert (result.stdout, result.stderr) == ("[]\n", f"gputrace: {GPUTRACE}: it holds no device code\n")
    (site.folder / "empty").touch()
    (site.folder / "wide.ptx").write_text(SMALL_PTX, encoding="utf-16")
    answers = {
        "missing": "cannot read missing: No such file",
        ".": "it is a folder",
        "/dev/zero": "it is not a file",
        "empty": "the file is empty",
        "wide.ptx": "UTF-16",
        KERNELS: "not an ELF file, an archive, a fatbin, an offload bundle or PTX",
    }
    for path, answer in answers.items():
        result = site.gputrace("objects", path, status=1)
        assert answer in result.stderr
        assert not result.stdout


def test_a_folder_that_cannot_be_made(site, small):
    assert "cannot make the folder" in site.gputrace("objects", small[1], "--extract", small[0], status=1).stderr
