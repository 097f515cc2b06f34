import gc
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch


def pytest_configure(config):
    """Parallel workers share the cores, with the processes that they start."""
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        threads = max(1, torch.get_num_threads() // int(workers))
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)


@pytest.hookimpl(tryfirst=True)  # before the workers start
def pytest_sessionstart():
    """Imports and tracing make millions of objects, which the collector would walk again and again."""
    if not torch.cuda.is_available():  # garbage would hold on to a GPU's memory for longer
        gc.set_threshold(20_000, 5, 5)
        folders = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a tracer would look for NVIDIA's driver at every operation


def pytest_collection_finish():
    if not torch.cuda.is_available():
        gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _freeze_survivors():
    """What outlives a file's tests is caches and late imports."""
    yield
    if not torch.cuda.is_available():
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session")
def remembered_results():
    from remembering import remember_results

    with pytest.MonkeyPatch.context() as monkeypatch:
        remember_results(monkeypatch)
        yield


def _call_with_room(function, /, **arguments):
    __tracebackhide__ = True
    return function(**arguments)


_call_with_room.__code__ = _call_with_room.__code__.replace(co_stacksize=2**16)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """CPython maps and unmaps memory whenever its frames cross a multiple of 16 KB, as tracers' do all the time.

    One huge frame makes it map a piece with room for all further ones.
    """
    function = pyfuncitem.obj
    pyfuncitem.obj = partial(_call_with_room, function)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = function


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not needing_gpu:
        return
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, Ampere or newer"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))


def fail_if_skipped_in_ci(report):
    """A test that CI skips can stay broken unnoticed."""
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI may skip only tests marked `gpu`. {report.longrepr[2]}"
    return report


@pytest.fixture
def fused_calls(device, monkeypatch):
    """The name and options of each fused norm that runs. On the CPU its kernels run in the emulator, at any size."""
    from emulator import GPUS, EmulatedGpu
    from trials.norm_trials import OPERATORS
    from widekernel.ops import dense
    from widekernel.ops.norm import fusion, module, operator

    def forget():
        dense._products.clear()
        for each in OPERATORS.values():
            each.forget()

    calls, forward = [], operator.BoundCall.forward

    def counted(call, *arguments):
        calls.append((call.operator.name, call.options))
        return forward(call, *arguments)

    monkeypatch.setattr(operator.BoundCall, "forward", counted)
    monkeypatch.setattr(module, "FEWEST_VALUES", 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device == "cpu":
        emulator = SimpleNamespace(gpu_for=lambda device: EmulatedGpu(GPUS[90]), unsupported_reason=lambda *_: None)
        monkeypatch.setattr(operator, "runtime", emulator)
        monkeypatch.setattr(dense, "product_in_float32", lambda left, right: left.float() @ right.float())
        monkeypatch.setattr(fusion, "is_on_gpu", lambda x: True)
    forget()
    yield calls
    forget()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the CPU, and again on a GPU under the marker `gpu`."""
    return request.param


def pytest_addoption(parser):
    parser.addoption(
        "--every-variant",
        action="store_true",
        help="run each GPU case in every dtype and layout, and many more random cases; takes minutes",
    )


@pytest.fixture
def every_variant(request):
    return request.config.getoption("--every-variant")
