"""The GPU check's own logic. That it passes on a GPU is not shown here."""

import sys
from collections import Counter

from harness import BUILD, ROOT

sys.path.insert(0, str(ROOT / "gpu-check"))


def check(site, *options, **more):
    command = [sys.executable, ROOT / "gpu-check" / "check.py", "--build", BUILD, *options]
    return [line.split(":")[0] for line in site.call(*command, **more).stdout.splitlines()]


def test_without_a_gpu_it_fails_exactly_the_claims_that_need_one(site):
    lines = check(site, "--device", "cpu", "--only", "training", status=1)
    assert [line for line in lines if not line.startswith("FAIL")] == [
        "PASS  The job exits 0, having forked",
        "PASS  Every step is there once",
        "PASS  Nothing is reported missing",
    ]
    assert len(lines) == 13


def test_the_job_that_gives_orders_runs_through(site):
    lines = check(site, "--device", "cpu", "--only", "default", status=1)
    assert [line[:4] for line in lines] == ["PASS", "FAIL", "FAIL", "FAIL"]


def test_its_claims_about_the_driver_hold_over_the_stand_in(site, driver):
    assert [line[:4] for line in check(site, "--only", "driver", env=driver)] == ["PASS"] * 4


def test_kernel_names_are_compared_by_count():
    from claims import name_differences

    assert name_differences(Counter("aab"), Counter("aba")) == {}
    assert name_differences(Counter("aab"), Counter("abbc")) == {"a": 1, "b": -1, "c": -1}
    assert name_differences(Counter(["a", "long"]), Counter(["a", "_Zlong"])) == {}
    assert name_differences(Counter(["a"]), Counter(["a", "_Zlong"])) == {"_Zlong": -1}
