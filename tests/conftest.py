import functools
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import Site  # noqa: E402
from toolchain import compile_c  # noqa: E402


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()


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
