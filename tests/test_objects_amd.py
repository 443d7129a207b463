"""`gputrace objects`, on what Clang builds from HIP, against LLVM's tools. scripts/install-conda installs them."""

import hashlib
import json
import re

import pytest
from toolchain import APART, TESTS

pytestmark = pytest.mark.conda

ROCM = APART / "rocm"
KERNELS = TESTS / "objects" / "kernels.hip"
TARGETS = ["gfx1100", "gfx90a:xnack+"]
DEMANGLED = {
    "plain",
    "void tiles::reverse<float, 256>(float*)",
    "tiles::recursive(int*, int)",
    "tiles::spilling(float volatile*)",
}
FIGURES = {
    "registers": "vgpr_count",
    "accumulator_registers": "agpr_count",
    "scalar_registers": "sgpr_count",
    "vector_spills": "vgpr_spill_count",
    "scalar_spills": "sgpr_spill_count",
    "shared_bytes": "group_segment_fixed_size",
    "scratch_bytes": "private_segment_fixed_size",
    "constant_bytes": "kernarg_segment_size",
    "wavefront_size": "wavefront_size",
}
PACKINGS = pytest.mark.parametrize(("options", "compression"), [([], None), (["--offload-compress"], "zstd")])


def llvm(site, tool, *arguments):
    assert (ROCM / "bin" / tool).exists(), "run scripts/install-conda"
    return site.call(ROCM / "bin" / tool, *arguments)


def build(site, output, *options, targets=TARGETS):
    archs = [f"--offload-arch={target}" for target in targets]
    bare = ["-nogpuinc", "-nogpulib", f"--rocm-path={ROCM}"]
    llvm(site, "clang++-19", "-x", "hip", "-O2", "-fPIC", "-c", *bare, *archs, *options, KERNELS, "-o", output)
    return site.folder / output


def unbundled(site, bundle, kind="o"):
    """The code for each target, as clang-offload-bundler extracts it."""
    bundler = ["clang-offload-bundler", f"--type={kind}", f"--input={bundle}"]
    found = {}
    for name in llvm(site, *bundler, "--list").stdout.split():
        if not name.startswith("host-"):
            llvm(site, *bundler, "--unbundle", f"--targets={name}", "--output=unbundled")
            found[name.split("--")[1]] = (site.folder / "unbundled").read_bytes()
    return found


def figures(site, code):
    """For each kernel, what llvm-readelf says of it."""
    (site.folder / "noted").write_bytes(code)
    found = {}
    for text in re.split(r"^  -", llvm(site, "llvm-readelf", "--notes", "noted").stdout, flags=re.MULTILINE):
        fields = dict(re.findall(r"^(?: | {4})\.(\w+): +(\S+)$", text, re.MULTILINE))
        if fields:
            kernel = {ours: int(fields[theirs]) if theirs in fields else None for ours, theirs in FIGURES.items()}
            is_open = fields.get("uses_dynamic_stack") == "true"
            found[fields["name"]] = {**kernel, "stack_bytes": None if is_open else kernel["scratch_bytes"]}
    return found


def assert_agrees(site, objects, codes):
    assert sorted(it["arch"] for it in objects) == sorted(codes) != []
    for it in objects:
        code = codes[it["arch"]]
        assert (it["kind"], it["sha256"], it["bytes"]) == ("amdgpu", hashlib.sha256(code).hexdigest(), len(code))
        assert it["target"] == f"amdgcn-amd-amdhsa--{it['arch']}"
        ours = {
            kernel["name"]: {field: kernel[field] for field in [*FIGURES, "stack_bytes"]} for kernel in it["kernels"]
        }
        assert ours == figures(site, code) != {}


@PACKINGS
def test_a_bundle_and_the_code_extracted_from_it(site, options, compression):
    bundle = build(site, "built.hipfb", "--offload-device-only", *options)
    objects, codes = site.objects(bundle, "--extract", "out"), unbundled(site, bundle)
    assert_agrees(site, objects, codes)
    for it in objects:
        assert it["compression"] == compression
        assert {kernel["demangled"] for kernel in it["kernels"]} == DEMANGLED
        assert [kernel["demangled"] for kernel in it["kernels"] if kernel["stack_bytes"] is None] == [
            "tiles::recursive(int*, int)"
        ]
        assert all(any(kernel[field] for kernel in it["kernels"]) for field in ["vector_spills", "shared_bytes"])
        assert compression or bundle.read_bytes()[it["offset"] :].startswith(codes[it["arch"]])
        assert site.objects(f"out/{it['sha256']}.co") == [{**it, "offset": 0, "compression": None}]


@PACKINGS
def test_object_files_archives_and_libraries(site, options, compression):
    units = [build(site, "first.o", *options), build(site, "second.o", "-DUNIT=second")]
    hashes = []
    for unit, packed in zip(units, [compression, None]):
        llvm(site, "llvm-objcopy", "--dump-section=.hip_fatbin=section", unit, "copy.o")
        objects = site.objects(unit)
        assert_agrees(site, objects, unbundled(site, "section"))
        assert {it["compression"] for it in objects} == {packed}
        hashes += [it["sha256"] for it in objects]
    site.call("ar", "rc", "both.a", *units)
    llvm(site, "ld.lld", "-shared", *units, "-o", "both.so")
    for path in ("both.a", "both.so"):
        assert [it["sha256"] for it in site.objects(path)] == hashes


@pytest.mark.parametrize("version", ["4", "5", "6"])
def test_code_object_versions_and_features(site, version):
    targets = ["gfx908:sramecc-:xnack-", "gfx942:sramecc+", *(["gfx11-generic"] if version == "6" else [])]
    options = [f"-mcode-object-version={version}", "-mllvm", "--amdgpu-force-generic-version=1"]
    bundle = build(site, "built", "--offload-device-only", *options[: 3 if version == "6" else 1], targets=targets)
    objects = site.objects(bundle, "--extract", "out")
    assert_agrees(site, objects, unbundled(site, bundle))
    bare = [it for file in (site.folder / "out").iterdir() for it in site.objects(file)]
    assert {(it["arch"], it["version"]) for it in bare} == {(target, version) for target in targets}


def test_every_processor_is_named_by_its_header(site):
    (site.folder / "empty.s").touch()
    assemble = ["llvm-mc", "-triple=amdgcn-amd-amdhsa", "--amdhsa-code-object-version=6", "empty.s"]
    processors = re.findall(r"^  (gfx\S+) +- Select the", llvm(site, *assemble, "-mcpu=help").stderr, re.MULTILINE)
    assert len(processors) > 40
    for processor in processors:
        llvm(site, *assemble, f"-mcpu={processor}", "-filetype=obj", "-o", f"{processor}.o")
    site.call("ar", "rcS", "all.a", *(f"{processor}.o" for processor in processors))
    result = site.gputrace("objects", "all.a", "--json", status=1)
    assert [it["arch"] for it in json.loads(result.stdout)] == processors
    assert result.stderr.count("no note of metadata") == len(processors)


def test_a_code_object_without_sections(site):
    code = build(site, "built.hsaco", "--offload-device-only", "--no-gpu-bundle-output", targets=["gfx90a"])
    llvm(site, "llvm-objcopy", "--strip-sections", code, "stripped")
    assert_agrees(site, site.objects("stripped"), {"gfx90a": (site.folder / "stripped").read_bytes()})


@pytest.mark.parametrize("options", [[], ["--offload-device-only", "--gpu-bundle-output", "--offload-compress"]])
def test_relocatable_code_is_bitcode(site, options):
    path = build(site, "built", "-fgpu-rdc", *options)
    codes = unbundled(site, path, "bc" if options else "o")
    expected = {("bitcode", target, hashlib.sha256(codes[target]).hexdigest()) for target in TARGETS}
    assert {(it["kind"], it["arch"], it["sha256"]) for it in site.objects(path)} == expected


def test_text_shows_each_kernels_figures(site):
    bundle = build(site, "built", "--offload-device-only", targets=["gfx90a"])
    [code] = site.objects(bundle)
    _, header, *rows, _, summary = site.gputrace("objects", bundle).stdout.splitlines()
    assert header.split() == ["VGPRS", "AGPRS", "SGPRS", "VSPILLS", "SSPILLS", "LDS", "SCRATCH", "KERNEL"]
    assert summary == "1 AMDGPU code object (gfx90a)"
    fields = [*list(FIGURES)[:6], "stack_bytes"]
    expected = [
        [*("unknown" if kernel[field] is None else f"{kernel[field]:,}" for field in fields), kernel["demangled"]]
        for kernel in code["kernels"]
    ]
    assert [row.split(maxsplit=7) for row in rows] == expected


@PACKINGS
def test_a_cut_off_bundle_is_reported(site, options, compression):
    bundle = build(site, "built", "--offload-device-only", *options)
    whole = site.objects(bundle)
    bundle.write_bytes(bundle.read_bytes()[:-3])
    result = site.gputrace("objects", bundle, "--json", status=1)
    assert json.loads(result.stdout) == ([] if compression else whole[:-1])
    assert "cut off" in result.stderr
