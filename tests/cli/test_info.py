import re

import torch
from widekernel.cli import info


def test_info_names_versions_devices_compilers_and_backends(device, capsys):
    assert info.main([]) == 0
    printed = capsys.readouterr().out
    for expected in (torch.__version__.split("+")[0], "C++ compiler", "NVRTC", "cache folder"):
        assert expected in printed
    choices = printed.split(f"Backend `auto` on {device}")[1].split("\n\n")[0]
    assert re.search(r"depthwise_conv2d 31x31 .* custom: \w", choices)
    assert re.search(r"depthwise_conv3d .* (custom|torch): \w", choices)
    assert re.search(r"dcnv4 +custom: \w", choices)
    assert re.search(r"sepconv +(custom|torch): \w", choices)
