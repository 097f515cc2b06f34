import os
import subprocess
import sys

PROGRAM = """
import os, sys, torch
sys.modules["cuda"] = sys.modules["cuda.bindings"] = None
from widekernel import ops
from widekernel.ops.depthwise import cpu
from widekernel.ops.runtime import cpp, gpu, nvrtc, status
assert not torch.cuda.is_initialized() and not os.path.exists(os.environ["WIDEKERNEL_CACHE_DIR"])

assert "cuda-bindings" in status.report()["NVRTC"]
assert gpu.unsupported_reason(torch.device("cuda", 0))
for dtype in (torch.float32, torch.float64):
    for size in (9, 12):
        x, weight = torch.randn(2, 8, size, size, dtype=dtype), torch.randn(8, 1, 7, 7, dtype=dtype)
        torch.testing.assert_close(ops.depthwise_conv2d(x, weight), torch.nn.functional.conv2d(x, weight, groups=8))
"""


def test_no_compiler_and_no_cuda_bindings_cost_one_notice(tmp_path):
    environment = {**os.environ, "PATH": str(tmp_path), "CXX": ""}
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("no C++ compiler") == 1
