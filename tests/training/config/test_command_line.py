import os
import subprocess
import sys
from pathlib import Path

import pytest
from widekernel.cli.main import main
from widekernel.training.engine.run_folder import RunFolder


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("trian", "unknown command 'trian'"),
        ("train trainer.max_epoch=3", "'trainer.max_epoch'; did you mean trainer.max_epochs"),
        ("train modle=replknet", "'modle'; did you mean model"),
        ("train +trainer.max_epoch=3", "'trainer.max_epoch'"),
        ("train checkpoint=a.ckpt", "'checkpoint'; did you mean model.checkpoint"),
        ("train outptu_dir=é[1]", "'outptu_dir'; did you mean output_dir"),
        ("train replknet", "key=value, got 'replknet'"),
        ("train model=replk", "model 'replk'; choose from csn, flash_internimage, mednext"),
        ("train model.name=replknet_32b", "unknown model 'replknet_32b'"),
        ("train model.name=replknet_31b.in2k", "in2k"),
        ("train model.name=slak_tiny model.pretrained=true", "drive.google.com"),
        ("train model.checkpoint=absent.pth", "absent.pth does not exist"),
        ("train model.arguments.drop_rate=0.1", "+model.arguments.drop_rate"),
        ("train +model.arguments.dropout=0.1", "dropout"),
        ("train +model.arguments.in_chans=4", "in_chans"),
        ("train +model.arguments.global_pool=mean", "global_pool"),
        ("train +model.arguments.num_classes=5", "model.arguments.num_classes"),
        ("train +model.arguments.features_only=true", "model.arguments.features_only"),
        ("train hydra.run.dir=run", "hydra.run.dir has no effect"),
        ("train optimizer.name=adahessian", "optimizer.name=adahessian"),
        ("train optimizer.name=bnbadam", "optimizer.name=bnbadam"),
        ("train data.batch_size=many", "data.batch_size"),
        ("train data.image_size=200000", "data.image_size must be from 1 to 4096"),
        ("train model=timm data.root=.", "data=folder"),
        ("train data.batch_size=0", "data.batch_size"),
        ("train data.batch_size=[", "data.batch_size"),
        ("train data.batch_size=8,16", "data.batch_size"),
        ("train data.root=absent", "absent is not a folder"),
        ("train data.root=.", "train-images-idx3-ubyte"),
        ("train trainer.max_epochs=0", "trainer.max_epochs"),
        ("train trainer.max_steps=0", "trainer.max_steps"),
        ("train trainer.max_epochs=-1", "trainer.max_steps"),
        ("train trainer.precision=half", "trainer.precision=half"),
        ("train trainer.accelerator=abacus", "trainer.accelerator=abacus"),
        ("train optimizer.name=adamx", "optimizer.name 'adamx'"),
        ("train backend=fast", "backend must be one of auto, custom, cudnn, torch"),
        ("train seed=1,2", "--multirun"),
        ("train -m seed=1,-1", "seed must be"),
        ("train -m seed=range(1000000000)", "more than 1000 jobs"),
        ("train experiment=fashion", "experiment 'fashion'; choose from"),
        ("train model=timm model.name=resnet10t optimizer.layer_decy=0.5", "did you mean optimizer.layer_decay"),
        ("train model.name=test_vit model.kernel_size=31", "kernel"),
        ("train model.kernel_size=8", "model.kernel_size must be an odd number"),
        ("train experiment=finetune model=slak", "model=slak has no effect"),
        ("train model.checkpoint=a\x1b[2J.pth", "a\\x1b[2J.pth does not exist"),
        ("train augmentation.mixup=-1", "augmentation.mixup"),
        ("train augmentation.preload=true data.image_size=512", "the limit is 8 GiB"),
        ("train optimizer.ema_decay=1", "optimizer.ema_decay"),
        ("train trainer.devices=0", "trainer.devices"),
        ("train trainer.num_nodes=2", "torchrun"),
        ("eval model.pretrained=true", "model.name"),
        ("train seed=-1", "seed"),
        ("train resume=true", "output_dir"),
        ("train output_dir=", "output_dir"),
        ("eval", "checkpoint="),
        ("eval checkpoint=absent.ckpt", "absent.ckpt does not exist"),
        ("eval checkpiont=a.ckpt", "'checkpiont'; did you mean checkpoint"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it_and_leaves_nothing(refusal, command, named):
    assert named in refusal(*command.split())
    assert not os.listdir()


def test_an_unwritable_folder_is_named(quick, refusal):
    Path("file").touch()  # permission bits would not stop root
    message = refusal("train", *quick, "output_dir=file/run")
    assert "cannot write to output_dir" in message and "file/run" in message


def test_runs_in_one_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "noon")
    assert [RunFolder.claim(None).path.name for _ in range(3)] == ["noon", "noon_2", "noon_3"]


def test_a_folder_goes_to_one_run_even_before_it_has_written_anything():
    RunFolder.claim("run")
    with pytest.raises(FileExistsError):
        RunFolder.claim("run")


@pytest.mark.parametrize(
    ("command", "shown"), [("--help", "bench"), ("train --help", "max_epochs"), ("eval -h", "checkpoint")]
)
def test_help(capsys, command, shown):
    assert main(command.split()) == 0
    assert shown in capsys.readouterr().out


def test_the_traceback_is_there_on_request(monkeypatch):
    monkeypatch.setenv("WIDEKERNEL_TRACEBACK", "1")
    with pytest.raises(ValueError, match="backend"):
        main(["train", "backend=fast"])


def test_the_dispatcher_imports_no_library():
    check = "import sys, widekernel.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
