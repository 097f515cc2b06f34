"""A command imports only the libraries that its job needs."""

import subprocess
import sys

from classifier_files import save_image
from widekernel import ops
from widekernel.training.config.schema import BACKENDS
from widekernel.training.tasks.registry import TASKS, find_data_config, find_task

# Runs each argument as a command, and prints its status. None in `sys.modules` makes an import fail.
SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
from widekernel.cli.main import main
print([main(command.split()) for command in sys.argv[2:]])
"""


def run_without(libraries, commands, folder):
    finished = subprocess.run(
        [sys.executable, "-c", SCRIPT, libraries, *commands], cwd=folder, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout, finished.stderr


def test_help_needs_no_framework(tmp_path):
    commands = [f"{name} --help" for name in ("train", "eval", "predict", "export", "erf")]
    commands += ["train model=x3d data=folder -h", "train model=sepconv backend=cudnn data.pictures=é[1] -h"]
    printed, _ = run_without("torch timm lightning av", [*commands, "--version"], tmp_path)
    assert printed.endswith(f"{[0] * 8}\n")
    assert all(line in printed for line in ("name: replknet_nano", "name: video_folder", "name: sepconv_lite"))


def test_image_jobs_work_without_pyav_and_video_jobs_say_that_they_need_it(tmp_path):
    for seed in range(8):
        save_image(tmp_path / f"photos/{seed % 2}/{seed}.png", seed)
    small = "+model.arguments={widths:[4,8],depths:[1,1],kernel_sizes:[7,5]} data.image_size=16 data.num_workers=0"
    on_images = [
        f"train {small} data=folder data.root=photos trainer.max_epochs=1 backend=torch output_dir=run",
        "eval checkpoint=run/checkpoints/best.ckpt data.num_workers=0 backend=torch",
        "predict run/checkpoints/best.ckpt photos --backend torch",
        "export run/checkpoints/best.ckpt -o model.safetensors",
        "erf model.safetensors --size 32 --samples 1 --backend torch",
    ]
    on_video = ["train model=x3d", "train model=sepconv", "interpolate in.mp4 -o out.mp4"]
    printed, errors = run_without("av", [*on_images, *on_video], tmp_path)
    assert printed.endswith(f"{[0] * 5 + [1] * 3}\n")
    assert all(line.startswith("error: video needs PyAV") for line in errors.splitlines()[-3:])


def test_what_help_knows_without_importing_is_right():
    assert BACKENDS == ops.BACKENDS
    for name in TASKS:
        assert (find_task(name).name, find_task(name).data_config) == (name, find_data_config(name))
