import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "selfsup",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("selfsup")

# Test models are tiny and tests run side by side: more threads would only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Tests compare runs closely, and must do so on every CPU.
os.environ["SELFSUP_BFLOAT16"] = "0"
# lightly, our oracle, asks its maker's server for the latest version unless told it has.
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("tools", "release"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Logs may name files that are not UTF-8, and xdist cannot send such text."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SELFSUP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_warnings():
    from selfsup.console import forget_warnings

    forget_warnings()


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds cifar10/, photos/ and bccd/."""
    if not os.environ.get("SELFSUP_DATA"):
        pytest.skip("set SELFSUP_DATA to run tests on real images")
    return Path(os.environ["SELFSUP_DATA"])


@pytest.fixture(scope="session")
def splits(tmp_path_factory):
    """48 training and 12 validation images in 3 classes. Do not change them."""
    from tests.tiny import write_splits

    return write_splits(tmp_path_factory.mktemp("splits"))
