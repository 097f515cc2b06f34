"""The private names of PyTorch that we depend on are still there, and are used from one module only."""

import inspect
import re
import traceback
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from widekernel import ops
from widekernel.ops import recomputation, torch_internals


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


@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_a_checkpoint_keeps_its_function_where_we_look_for_it(reentrant):
    found = []

    def block(input):
        found.append("detected" if recomputation._may_be_in_checkpoint() else None)
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_globals is vars(torch.utils.checkpoint):
                owner, attribute = recomputation._stored_function(frame)
                found.append(attribute if callable(getattr(owner, attribute, None)) else None)
        return input.tanh()

    torch.utils.checkpoint.checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    assert list(filter(None, found)) == ["detected", "run_function" if reentrant else "recompute_fn"], (
        f"PyTorch {torch.__version__} has changed the internals of torch.utils.checkpoint that ops/recomputation.py "
        "reads, so use_backend no longer holds for a recomputation"
    )


@pytest.mark.parametrize("folder", ["cli", "media", "models", "ops", "package", "training"])
def test_no_other_source_names_them(folder):
    sources = list((Path(ops.__file__).resolve().parents[1] / folder).rglob("*.py"))
    private = re.compile(r"\btorch(\.\w+)*(\.| import (\w+, )*)_[^_]")
    users = [path.name for path in sources if private.search(path.read_text())]
    assert sources and users == (["torch_internals.py"] if folder == "ops" else [])
