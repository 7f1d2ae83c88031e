"""`pytest --cuda` runs the tests that need CUDA: on the GPU, or else on the simulated device.

They have a process to themselves, since the simulation cannot be undone.
"""

import os

import pytest

from tests.simulated_cuda import state

IS_SIMULATED = pytest.StashKey[bool]()
_OBSTACLE = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help=__doc__.splitlines()[0])


def pytest_configure(config):
    config.stash[IS_SIMULATED] = False
    if not config.option.cuda:
        config.stash[_OBSTACLE] = "run by `pytest --cuda`"
        return
    import torch

    if torch.cuda.is_available():
        return
    from tests.simulated_cuda import driver

    if not (obstacle := driver.obstacle()):
        driver.install()
        config.stash[IS_SIMULATED] = True
    elif os.environ.get("CI"):
        raise pytest.UsageError(f"CI may not skip the CUDA tests, but {obstacle}")
    else:
        config.stash[_OBSTACLE] = obstacle


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("cuda")
    if config.option.cuda:
        config.hook.pytest_deselected(items=[i for i in items if not i.get_closest_marker("cuda")])
        items[:] = [item for item in items if item.get_closest_marker("cuda")]


@pytest.hookimpl(tryfirst=True)  # before fixtures are set up
def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and _OBSTACLE in item.config.stash:
        pytest.skip(item.config.stash[_OBSTACLE])
    vars(state.machine).update(vars(state.Machine()))
    state.reset()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    result = yield
    if state.hazards:
        pytest.fail(state.report(), pytrace=False)
    return result


@pytest.fixture
def gpu():
    """The device's name. A test that asks for it is a CUDA test."""
    return "cuda"


@pytest.fixture
def simulated(gpu, pytestconfig):
    """For a test that changes the machine, or reads what was counted: see `state`."""
    if not pytestconfig.stash[IS_SIMULATED]:
        pytest.skip("only the simulated CUDA device shows this")
    return state
