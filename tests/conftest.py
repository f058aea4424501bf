import os
import sys
from pathlib import Path

import pytest

# On `sys.path` rather than in fixtures, because worker processes also import these modules.
sys.path.insert(0, str(Path(__file__).with_name("support")))
# OpenMP threads busy-wait, which makes small calculations several times slower if another core is in use.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QCFLOW_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def library():
    from synthetic_library import build_library  # imports pandas and RDKit

    return build_library()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from qcflow.cluster.gpus import NoGpuError, find_usable_gpus

        try:
            find_usable_gpus()
        except NoGpuError as error:
            # A GPU that computes wrong results fails the test instead of skipping it.
            if "the test calculation" in str(error):
                raise
            pytest.skip(str(error))
