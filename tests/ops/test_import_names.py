"""After `ops.compat.install()`, research code imports our operators, unless it has the real package."""

import importlib.util
import sys

import pytest
import torch
from widekernel import ops
from widekernel.ops import compat

PACKAGES = ["depthwise_conv2d_implicit_gemm", "depthwise_conv3d", "DCNv3", "DCNv4", "sepconv"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Writes a file of the user's repository."""

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("line", "want"),
    [
        (
            "from depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM as got",
            "DepthWiseConv2dImplicitGEMM",
        ),
        ("from depthwise_conv3d import DepthwiseConv3d as got", "DepthwiseConv3d"),
        ("from DCNv4 import DCNv4 as got", "DCNv4"),
        ("import DCNv4; got = DCNv4.modules.DCNv4", "DCNv4"),
        ("from DCNv4.modules.dcnv4 import DCNv4 as got", "DCNv4"),
        ("from DCNv4.functions import DCNv4Function as got", "DCNv4Function"),
        ("import sepconv; got = sepconv.FunctionSepconv", "FunctionSepconv"),
        ("from sepconv import sepconv; got = sepconv.sepconv_func", "sepconv_func"),
        ("from sepconv.sepconv import *; got = ModuleSepconv", "ModuleSepconv"),
    ],
)
def test_import(line, want):
    with pytest.raises(ImportError):
        exec(line, {})
    assert compat.install() == compat.install() == PACKAGES
    exec(line, names := {})
    assert names["got"] is getattr(ops if want == "DCNv4" else compat, want)
    assert all(map(importlib.util.find_spec, PACKAGES))


def test_real_packages_are_left_alone_and_not_imported(project):
    project("DCNv4/__init__.py", "DCNv4 = 'real'")
    project("depthwise_conv2d_implicit_gemm.py", "import _depthwise_conv2d_implicit_gemm_C")
    project("_depthwise_conv2d_implicit_gemm_C.py")
    project("sepconv.py", "raise SystemExit")
    assert compat.install() == ["depthwise_conv3d", "DCNv3"]
    assert importlib.import_module("DCNv4").DCNv4 == "real"


def test_a_clone_or_a_wrapper_without_its_extension_is_no_package(project):
    project("depthwise_conv2d_implicit_gemm.py", "import _depthwise_conv2d_implicit_gemm_C")
    project("DCNv4/README.md")
    project("sepconv/sepconv.py", "import cupy")
    project("sepconv/losses.py", "WEIGHT = 2")
    assert compat.install() == PACKAGES
    assert importlib.import_module("sepconv.sepconv").ModuleSepconv is compat.ModuleSepconv
    assert importlib.import_module("sepconv.losses").WEIGHT == 2


@pytest.mark.parametrize("last", [(256,), (256, 0)], ids=["without remove_center", "with it"])
def test_the_passes_of_the_dcnv3_extension(last):
    compat.install()
    extension, settings = importlib.import_module("DCNv3"), (3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 1.0)
    *operands, grad_output = (torch.randn(2, 5, 6, width) for width in (8, 36, 18, 8))
    with torch.no_grad():  # as inside an autograd function
        got = extension.dcnv3_forward(*operands, *settings, *last)
        gradients = extension.dcnv3_backward(*operands, *settings, grad_output, *last)
    with ops.use_backend("torch"):
        want = compat.DCNv3Function.apply(*(each.requires_grad_() for each in operands), *settings, *last)
    wanted = (want, *torch.autograd.grad(want, operands, grad_output))
    torch.testing.assert_close((got, *gradients), wanted, rtol=1e-4, atol=1e-4)


def test_conv3d_imports_from_the_folder_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(compat.__path__[0])
    assert issubclass(importlib.import_module("depthwise_conv3d").DepthwiseConv3d, ops.DepthwiseConv3d)
