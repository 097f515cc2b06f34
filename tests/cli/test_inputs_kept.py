"""No command replaces a file that it reads, however that was named."""

from pathlib import Path

import pytest
from classifier_files import TWO_STAGES, save_image, save_run_checkpoint
from widekernel.cli.main import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    save_run_checkpoint("m.ckpt", **TWO_STAGES)
    for seed, name in enumerate(("photos/1.png", "photos/2.png", "photos/deep/3.png")):
        save_image(Path(name), seed)
    for name in ("names.txt", "photos/clip.mp4"):
        Path(name).write_text("a\nb\nc\n")
    for link, target in (("link.mp4", "photos/2.png"), ("names.onnx", "names.txt"), ("m.png", "m.ckpt")):
        Path(link).symlink_to(target)


@pytest.mark.parametrize(
    "command",
    [
        "predict m.ckpt photos -o photos/deep/3.png",
        "predict m.ckpt ~/photos -o photos/1.png",
        "predict m.ckpt photos -o photos/clip.mp4",
        "predict m.ckpt photos --class-names names.txt -o names.txt",
        "predict ~/m.ckpt photos -o m.ckpt",
        "export m.ckpt --class-names names.txt -o names.onnx",
        "erf m.ckpt --images photos -o photos/deep/3.png",
        "interpolate photos -o link.mp4",
        "interpolate photos/1.png photos/2.png --checkpoint m.ckpt -o m.png",
    ],
)
def test_an_input_is_refused_as_the_output(command, capsys):
    output = Path(command.split()[-1])
    before = output.read_bytes()
    assert main([*command.split(), "--overwrite"]) == 1
    assert "is the input" in capsys.readouterr().err and output.read_bytes() == before


def test_another_file_in_an_input_folder_is_replaced():
    Path("photos/classes.csv").write_text("old")
    assert main(["predict", "m.ckpt", "photos", "--backend", "torch", "-o", "photos/classes.csv", "--overwrite"]) == 0
    assert "photos/deep/3.png" in Path("photos/classes.csv").read_text()
