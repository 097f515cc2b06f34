"""The private names of PyTorch that we depend on are still there, and are used from one module only."""

import re
from pathlib import Path

import pytest
import torch
from widekernel import ops
from widekernel.ops import torch_internals


@pytest.mark.parametrize("name", torch_internals.PATHS | (torch_internals.CUDA_PATHS if torch.version.cuda else {}))
def test_the_name_exists(name):
    assert getattr(torch_internals, name) is not None


def test_the_private_attributes_exist_and_mean_what_they_did():
    layer, tensor = torch.nn.ReLU(), torch.zeros(1)
    assert not torch_internals.has_hooks(layer) and not torch_internals.has_global_hooks()
    with layer.register_full_backward_hook(print), torch.nn.modules.module.register_module_forward_hook(print):
        assert torch_internals.has_hooks(layer) and torch_internals.has_global_hooks()
    with torch.autograd.forward_ad.dual_level():
        assert torch_internals.is_in_forward_ad()
    assert not torch_internals.is_in_forward_ad() and not torch_internals.is_exporting()
    assert torch_internals.change_count(tensor) + 1 == torch_internals.change_count(tensor.add_(1))
    marked = torch.compiler.assume_constant_result(lambda: None), torch_internals.run_while_tracing(lambda: None)
    assert vars(marked[0]) == vars(marked[1])


def test_no_other_source_names_them():
    sources = [path for path in Path(ops.__file__).resolve().parent.rglob("*.py") if path.name != "torch_internals.py"]
    assert [path.name for path in sources if re.search(r"\btorch(\.\w+)*\._[^_]", path.read_text())] == []
