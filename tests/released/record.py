"""Records what the installed widekernel offers and saves: `python tests/released/record.py FOLDER`.

`0.1.0/` was made by commit 1b59ca0. Never regenerate a release's folder: every later release has to pass with it.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
import sys
from importlib import import_module
from pathlib import Path

import timm
import torch
import yaml
from torch import nn
from widekernel import configs, models, ops
from widekernel.cli.main import SUBCOMMANDS, main

FOLDERS = ("cli", "media", "models", "ops", "training")
EXPORTING = ("media", "models", "ops", "ops.compat")
DOCUMENTED = (
    "cli.main:main",
    "media.field_picture:draw_fields",
    "media.seeking:SeekingReader",
    "ops.runtime.cpp:library_for",
    "ops.runtime.cpp:obstacle",
    "ops.runtime.gpu:gpu_for",
    "ops.runtime.gpu:obstacle",
    "ops.runtime.nvrtc:compile_cubin",
    "ops.runtime.plan:Launch",
    "ops.runtime.threads:describe",
    "ops.backends:decide_without_cudnn",
    "models.classifier:ConvNeXtLayout",
    "models.classifier:StagedClassifier",
    "models.classifier:build_classifier",
    "models.clips:CLIP_FORMATS",
    "models.interpolators:INTERPOLATORS",
    "models.merging:ConvBn",
    "models.merging:Mergeable",
    "models.records:weight_record",
    "training.classification:Classification",
    "training.config:LoaderConfig",
    "training.data.triplets:read_triplets",
    "training.erf:measure_field",
    "training.erf:sample_pictures",
    "training.export:export",
    "training.predict:predict",
    "training.task:Task",
)
TWO_STAGES = {"widths": (4, 8), "depths": (1, 1), "num_classes": 3}
WHOLE_MODELS = {
    "replknet_nano": TWO_STAGES | {"kernel_sizes": (13, 7), "drop_path_rate": 0.1},
    "unireplknet_mini": TWO_STAGES | {"kernel_sizes": (3, 7)},
    "slak_nano": TWO_STAGES | {"kernel_sizes": (9, 7)},
    "flash_internimage_nano": TWO_STAGES | {"group_channels": 4},
    "x3d_nano": TWO_STAGES | {"head_width": 8},
    "csn_nano": TWO_STAGES | {"widths": (8, 16)},
    "replknet3d_nano": TWO_STAGES | {"kernel_sizes": (7, 5)},
}
RUN = [
    "model=replknet",
    "+model.arguments={widths:[4,8],depths:[1,1],kernel_sizes:[7,5]}",
    "data.image_size=16",
    "optimizer.lr=0.03",
    "trainer.max_epochs=1",
    "trainer.accelerator=cpu",
    "trainer.enable_progress_bar=false",
    "output_dir=run",
]


def resolve(path):
    module, _, name = path.partition(":")
    found = import_module(f"widekernel.{module}")
    for part in name.split("."):
        found = getattr(found, part)
    return found


def parameters(function):
    """As `name`, `name=default` and so on, with `*` before those that are keyword-only. None for a value."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    described = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(each.startswith("*") for each in described):
            described.append("*")
        described.append(str(parameter.replace(annotation=parameter.empty)))
    return described


def members(path):
    """The path, and for a class the public methods and properties that we wrote."""
    owner = resolve(path)
    ours = [base for base in getattr(owner, "__mro__", ()) if base.__module__.startswith("widekernel.")]
    kinds = (property, staticmethod, classmethod, type(members))
    names = {name for base in ours for name, value in vars(base).items() if isinstance(value, kinds)}
    return [path, *(f"{path}.{name}" for name in sorted(names) if name == "__call__" or not name.startswith("_"))]


def signatures():
    exported = [f"{module}:{name}" for module in EXPORTING for name in resolve(f"{module}:__all__")]
    return {member: parameters(resolve(member)) for path in (*exported, *DOCUMENTED) for member in members(path)}


def modules():
    packages = [import_module(f"widekernel.{folder}") for folder in FOLDERS]
    found = [info.name for each in packages for info in pkgutil.walk_packages(each.__path__, f"{each.__name__}.")]
    return sorted(found)


def model_names():
    from widekernel.models.interpolators import INTERPOLATORS

    ours = [name for name in timm.list_models() if timm.model_entrypoint(name).__module__.startswith("widekernel.")]
    tagged = timm.list_models([f"{name}.*" for name in ours], include_tags=True)
    interpolators = [f"{name}.{tag}" for name, interpolator in INTERPOLATORS.items() for tag in interpolator.weights]
    return sorted({*ours, *tagged, *INTERPOLATORS, *interpolators})


def config_keys():
    def keys(node, prefix=""):
        for key, value in node.items():
            if key != "defaults":
                yield prefix + key
                yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) else ()

    root = Path(configs.__file__).parent
    files = sorted(root.rglob("*.yaml"))
    return {file.relative_to(root).as_posix(): list(keys(yaml.safe_load(file.read_bytes()))) for file in files}


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", printed.getvalue())))


def schemas():
    registered = torch._C._jit_get_all_schemas()
    return sorted(str(schema) for schema in registered if schema.name.startswith("widekernel::"))


def accelerated_model():
    """Holds a plain depthwise layer, and one of a subclass, for which `accelerate` makes a class."""
    layers = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 7, groups=4), timm.layers.Conv2dSame(4, 4, 5, 2, groups=4)
    return ops.accelerate(nn.Sequential(*layers, nn.BatchNorm2d(4), nn.ReLU(), ops.DeformableConv2d(4, 4, 3)))


def example(name):
    shape = (2, 3, 4, 32, 32) if name.startswith(("x3d", "csn", "replknet3d")) else (2, 3, 32, 32)
    return torch.arange(torch.Size(shape).numel()).mul(0.37).sin().view(shape)


def save_whole_models(folder):
    torch.manual_seed(0)
    built = {name: models.create_model(name, **arguments) for name, arguments in WHOLE_MODELS.items()}
    built["accelerated"] = accelerated_model()
    outputs = {}
    for name, model in built.items():
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            model(example(name))  # moves the running statistics
            outputs[name] = model.eval()(example(name))
    built["replknet_merged"] = models.merge_for_inference(built["replknet_nano"], example("replknet"))
    outputs["replknet_merged"] = outputs["replknet_nano"]
    for name, model in built.items():
        torch.save(model, folder / f"{name}.pt")
    torch.save(outputs, folder / "outputs.pt")


def record(folder):
    interface = {
        "signatures": signatures(),
        "modules": modules(),
        "models": model_names(),
        "configs": config_keys(),
        "flags": {command: flags(command) for command in SUBCOMMANDS},
        "schemas": schemas(),
    }
    (folder / "models").mkdir(parents=True)
    one_line_lists = re.sub(r"(?<=[\[,])\n {6}|\n {4}(?=\])", "", json.dumps(interface, indent=2))
    (folder / "interface.json").write_text(one_line_lists + "\n")
    save_whole_models(folder / "models")
    with contextlib.chdir(folder):
        assert main(["train", *RUN, "trainer.max_steps=30"]) == 0


if __name__ == "__main__":
    record(Path(sys.argv[1]))
