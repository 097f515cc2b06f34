import gzip
import multiprocessing
import signal
import struct
import sys
import textwrap
from pathlib import Path

import pytest
import timm
import torch
from widekernel.cli.main import main
from widekernel.media.image.idx import read_idx
from widekernel.training.data.image.fashion_mnist import SAMPLE_FOLDER
from widekernel.training.tasks.registry import DEFINED


@pytest.fixture(scope="session", autouse=True)
def _remembering(remembered_results):
    pass


@pytest.fixture(scope="session")
def write_data():
    """Writes the first few images of the bundled sample to a folder."""
    arrays = {path.stem: read_idx(path) for path in SAMPLE_FOLDER.glob("*.gz")}

    def write(folder, train=24, validation=11, gzipped=False):
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in arrays.items():
            array = array[: train if name.startswith("train") else validation]
            content = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
            (folder / (name + ".gz" * gzipped)).write_bytes(gzip.compress(content) if gzipped else content)
        return folder

    return write


@pytest.fixture(scope="session")
def quick(write_data, tmp_path_factory):
    """Arguments for a run of three steps an epoch, whose last maps are 1x1."""
    return [
        f"data.root={write_data(tmp_path_factory.mktemp('data'))}",
        "data.image_size=32",
        "data.batch_size=8",
        "+model.arguments={widths:[8,8,8,8],depths:[1,0,0,1]}",
        "trainer.max_epochs=1",
        "trainer.accelerator=cpu",
        "trainer.log_every_n_steps=1",
        "trainer.enable_progress_bar=false",
    ]


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WIDEKERNEL_TRACEBACK", raising=False)


@pytest.fixture
def killed():
    """Runs a function of `training_runs` in a process of its own, which has to die of SIGKILL."""

    def run(target, *arguments):
        multiprocessing.set_forkserver_preload(["widekernel.training.train"])
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        process = context.Process(target=target, args=arguments)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that has to fail, and returns its one line of error."""

    def run(*arguments):
        capsys.readouterr()
        assert main(list(arguments)) != 0
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def write(monkeypatch):
    """Writes a user's file. Afterwards its module, with its models and tasks, is forgotten."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    modules = []

    def write_file(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text), "utf-8")
        modules.append(Path(name).stem if name.endswith(".py") else "")

    def forget():
        for module in filter(None, modules):
            sys.modules.pop(module, None)
            for model in timm.list_models(module=module):
                timm.models._registry._model_entrypoints.pop(model)
            timm.models._registry._module_to_models.pop(module, None)
            for task in [name for name in DEFINED if name.startswith(f"{module}.")]:
                del DEFINED[task]

    write_file.forget = forget
    yield write_file
    forget()
