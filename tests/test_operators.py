"""Operators, on real PyTorch. test_memory.py compares their counts with its profiler's."""

import json
import sys

import pytest
from harness import PROGRAMS


@pytest.mark.parametrize("trust", ["", "1"])
def test_an_operator_that_takes_the_place_of_a_removed_one_has_its_own_name(site, pytorch, trust):
    """Trusted, PyTorch's operators are known by their names and not their schemas."""
    program = """
import torch
x = torch.ones(1)
for at in range(100):
    library = torch.library.Library("own", "FRAGMENT")
    library.define(f"op{at}(Tensor x) -> Tensor")
    library.impl(f"op{at}", torch.neg, "CPU")
    for _ in range(3):
        getattr(torch.ops.own, f"op{at}")(x)
    library._destroy()"""
    site.run(pytorch, "-c", program, env={"GPUTRACE_RECORD": "+ops", "GPUTRACE_TRUST_PYTORCH": trust or None})
    names = site.query("SELECT name FROM ranges WHERE name LIKE 'own::%' OR name = 'aten::neg' ORDER BY start_ns")
    assert [name for (name,) in names] == [name for at in range(100) for name in (f"own::op{at}", "aten::neg") * 3]


def test_an_operator_with_no_schema_keeps_a_name_of_any_length(site, pytorch):
    lengths = [*range(1, 40), 4095, 4096, 4097]
    program = f"""
import torch
# Such a range is made only under the profiler.
with torch.profiler.profile():
    for length in {lengths} * 2:
        with torch._C._profiler._RecordFunctionFast("z" * length):
            pass"""
    site.run(pytorch, "-c", program, env={"GPUTRACE_RECORD": "+ops"})
    found = site.query("SELECT name, flags FROM ranges WHERE kind = 'op' AND name LIKE 'z%' ORDER BY start_ns")
    assert found == [("z" * min(length, 4096), 8 * (length > 4096)) for length in lengths * 2]


def test_what_an_operator_reads_and_writes(site):
    program = """
import torch
a, b, c = (torch.ones(2, 1, 1, 1, 1, 3) for _ in range(3))
d = a.mul(b); a[1].t; a.sub_(b); torch.div(a, b, out=c); torch._foreach_add_([a, b], [c, d])
print([tensor.data_ptr() for tensor in (a, b, c, d)])"""
    a, b, c, d = json.loads(site.run(sys.executable, "-c", program, env={"GPUTRACE_RECORD": "+shapes"}).stdout)
    found = {
        name: json.loads(attrs) for name, attrs in site.query("SELECT name, attrs FROM ranges WHERE attrs IS NOT NULL")
    }
    for name, reads, writes in [
        ("mul", {a, b}, {d}),
        ("select", set(), set()),
        ("sub_", {a, b}, {a}),
        ("div", {a, b}, {c}),
        ("_foreach_add_", {a, b, c, d}, {a, b}),
    ]:
        assert [set(found[f"aten::{name}"][part]) for part in ("reads", "writes")] == [reads, writes], name
    assert (found["aten::mul"]["shapes"], found["aten::mul"]["dtypes"]) == ([[2, 1, 1, 1, 1, 3]] * 2, ["float32"] * 2)


def test_a_launch_has_its_operator_and_its_stack(site, with_cupti):
    program = """
import device, torch; device.call("cuInit", 0)
kernel = device.function("scale")
library = torch.library.Library("own", "DEF")
library.define("scale(Tensor x) -> Tensor")
library.impl("scale", lambda x: device.launch(kernel) or x + 1, "CPU")
torch.ops.own.scale(torch.ones(1))
device.launch(kernel)"""
    env = {**with_cupti, "GPUTRACE_RECORD": "+ops,+stacks", "PYTHONPATH": PROGRAMS.parent / "cuda"}
    site.run(sys.executable, "-c", program, env=env)
    linked = """
        SELECT k.name, o.name, (SELECT min(line) FROM stacks WHERE stack = c.stack AND file = '<string>')
        FROM kernels k JOIN calls c USING (process, correlation)
        LEFT JOIN ranges o ON o.correlation = c.op ORDER BY c.start_ns"""
    assert site.query(linked) == [("scale", "own::scale", 6), ("scale", None, 8)]
