"""The GPU check's own logic. That it passes on a GPU is not shown here."""

import sys
from collections import Counter

from harness import BUILD, ROOT

sys.path.insert(0, str(ROOT / "gpu-check"))


def test_without_a_gpu_it_fails_exactly_the_claims_that_need_one(site):
    command = [sys.executable, ROOT / "gpu-check" / "check.py", "--build", BUILD, "--device", "cpu", "--rounds", 1]
    lines = site.call(*command, status=1).stdout.splitlines()
    # The last is the overhead, which is noise here.
    assert [line.split(":")[0] for line in lines[:-1] if not line.startswith("FAIL")] == [
        "PASS  The job exits 0",
        "PASS  Every step is there once",
        "PASS  Nothing is reported missing",
        "PASS  A job that starts torch.profiler still finishes",
    ]
    assert len(lines) == 13


def test_kernel_names_are_compared_by_count():
    from check import name_differences

    assert name_differences(Counter("aab"), Counter("aba")) == {}
    assert name_differences(Counter("aab"), Counter("abbc")) == {"a": 1, "b": -1, "c": -1}
    assert name_differences(Counter(["a", "long"]), Counter(["a", "_Zlong"])) == {}
    assert name_differences(Counter(["a"]), Counter(["a", "_Zlong"])) == {"_Zlong": -1}
