"""Reads weight files: the authors', timm's and ours. Defines the description that makes ours self-contained."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.models import get_arch_name
from torch import Tensor

from ...errors import InputError
from .layouts import Note, choose_entry, without_prefix
from .pickles import load_pickled

DESCRIPTION_KEY = "widekernel"
CHECKSUM_KEY = "widekernel_sha256"  # in the metadata of a safetensors file
# Raise it only when an older release would misread a new file. Every earlier version stays readable.
FORMAT_VERSION = 1

_OPTIONAL = ("multi_label", "imports")


@dataclass(frozen=True)
class Description:
    """What a checkpoint says about its weights. Only JSON values, none of which is ever imported."""

    task: str
    model_name: str
    model_arguments: dict[str, Any]
    class_names: list[str]
    preprocessing: dict[str, Any]  # timm's input_size, mean, std, interpolation, crop_pct and crop_mode
    data: dict[str, Any]  # name, root and batch_size of the data that scored it
    multi_label: bool = False  # whether each logit stands alone, under a sigmoid
    imports: list[str] = field(default_factory=list)  # the user's modules that it needs, for an error to name

    def to_dict(self) -> dict[str, Any]:
        entries = {key: value for key, value in asdict(self).items() if value or key not in _OPTIONAL}
        return {"format_version": FORMAT_VERSION, **entries}

    @classmethod
    def from_dict(cls, entry: Any, path: Path) -> "Description":
        """Unknown entries are ignored, so that a later release can add some without a new version."""
        version = entry.get("format_version") if isinstance(entry, Mapping) else None
        if not isinstance(version, int):
            raise InputError(f"checkpoint {path} is damaged: its description has no format_version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"checkpoint {path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade widekernel"
            )
        names = [each.name for each in fields(cls) if each.name in entry or each.name not in _OPTIONAL]
        if missing := [name for name in names if name not in entry]:
            raise InputError(f"checkpoint {path} is damaged: its description lacks {', '.join(missing)}")
        return cls(**{name: entry[name] for name in names})


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a weight file under the model's own keys, and its description if widekernel wrote it."""

    path: Path
    state_dict: dict[str, Tensor]
    description: Description | None
    notes: tuple[Note, ...] = ()

    def without_prefix(self, first_layers: Iterable[str] = ()) -> "Checkpoint":
        """Only the network whose first layers have these names, if the file is of a module that wraps it."""
        try:
            state_dict, notes = without_prefix(self.state_dict, first_layers)
        except InputError as error:
            raise InputError(f"checkpoint {self.path}: {error}") from None
        return replace(self, state_dict=state_dict, notes=(*self.notes, *notes))

    def without(self, prefix: str) -> "Checkpoint":
        return replace(
            self, state_dict={key: each for key, each in self.state_dict.items() if not key.startswith(prefix)}
        )

    def require_description(self) -> Description:
        if self.description is None:
            raise InputError(
                f"checkpoint {self.path} holds weights but does not say for which model, as those from a widekernel "
                "run do; load it with create_model(NAME, checkpoint=FILE) or model.name=NAME model.checkpoint=FILE"
            )
        return self.description

    def describes(self, model_name: str) -> bool:
        return self.description is not None and get_arch_name(self.description.model_name) == get_arch_name(model_name)

    def arguments_for(self, model_name: str) -> dict[str, Any]:
        """The constructor arguments that the file records for this architecture, its 2-D form or its backbone."""
        if not self.describes(model_name) and self.describes(model_name.removeprefix("upernet_")):
            recorded = self.require_description().model_arguments
            return {key: value for key, value in recorded.items() if key not in ("num_classes", "drop_rate")}
        suits = self.describes(model_name) or self.describes(model_name.replace("replknet3d_", "replknet_"))
        return self.require_description().model_arguments if suits else {}


def users_modules(model_name: str, *classes: type) -> list[str]:
    """Those that register the model and define the classes, unless they come with widekernel."""
    parts = [*([timm.model_entrypoint(model_name)] if timm.is_model(model_name) else []), *classes]
    modules = dict.fromkeys(part.__module__ for part in parts)
    return [module for module in modules if module.partition(".")[0] not in ("timm", "widekernel")]


def import_advice(modules: Sequence[str]) -> str:
    """The end of an error about a name that these modules define."""
    if "__main__" in modules:
        return "which the script that trained it defines; import that script with --import FILE.py"
    flags = " ".join(f"--import {module}" for module in modules)
    return f"which needs your own code; if you trust it, add {flags} (or imports=[{','.join(map(str, modules))}])"


def read_checkpoint(path: str | os.PathLike[str], entry: str | None = None) -> Checkpoint:
    """Read a PyTorch or safetensors file onto the CPU. No code from the file runs.

    `entry` chooses among several sets of weights in one file, such as "model" and "model_ema".
    """
    path = Path(os.path.expanduser(path))
    if not path.exists():
        raise FileNotFoundError(f"checkpoint {path} does not exist")
    if path.is_dir():
        raise IsADirectoryError(f"checkpoint {path} is a folder; name a file, such as checkpoints/best.ckpt in it")
    try:
        content = _load_safetensors(path) if _is_safetensors(path) else _load_pickled(path)
    except (PermissionError, InputError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"cannot read checkpoint {path} ({path.stat().st_size:,} bytes): it is truncated or damaged, "
            "is no weight file, or needs code to run in order to load"
        ) from error

    if not isinstance(content, Mapping):
        raise InputError(f"checkpoint {path} holds no state dict; save model.state_dict(), not the model")
    return checkpoint_of(content, path, entry)


def checkpoint_of(content: Mapping[str, Any], path: Path, entry: str | None = None) -> Checkpoint:
    """From what was read from `path`."""
    try:
        state_dict, notes = choose_entry(content, entry)
    except InputError as error:
        raise InputError(f"checkpoint {path}: {error}") from None
    if not state_dict:
        raise InputError(f"checkpoint {path} holds no weights; its entries are {list(content)[:10]}")
    description = Description.from_dict(content[DESCRIPTION_KEY], path) if DESCRIPTION_KEY in content else None
    return Checkpoint(path, state_dict, description, tuple(notes))


def unwrap(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """The weights among all that a file holds, under the model's own keys."""
    return choose_entry(content)[0]


def write_safetensors(path: Path, state_dict: Mapping[str, Tensor], description: Description) -> None:
    """The description goes into the file's metadata, as JSON, beside a checksum of it and of the tensors."""
    # Copies, because the format refuses tensors that share memory.
    tensors = {
        key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in state_dict.items()
    }
    metadata = {"format": "pt", DESCRIPTION_KEY: json.dumps(description.to_dict())}
    metadata[CHECKSUM_KEY] = _checksum(tensors, metadata[DESCRIPTION_KEY])
    path.write_bytes(safetensors.torch.save(tensors, metadata))  # save_file would make it readable by its owner alone


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # the header's length, then the header


def _load_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, framework="pt") as file:
        content: dict[str, Any] = {"state_dict": {key: file.get_tensor(key) for key in file.keys()}}  # noqa: SIM118
        metadata = file.metadata() or {}
    description = metadata.get(DESCRIPTION_KEY, "")
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != _checksum(content["state_dict"], description):
        raise _damaged(path, f"its content does not match the checksum {CHECKSUM_KEY} in its metadata")
    if description:
        content[DESCRIPTION_KEY] = json.loads(description)
    return content


def _checksum(tensors: Mapping[str, Tensor], description: str) -> str:
    digest = hashlib.sha256(description.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"\n{key} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _load_pickled(path: Path) -> Any:
    if zipfile.is_zipfile(path):  # PyTorch's older format has no checksums
        _check_archive(path)
    return load_pickled(path)


def _check_archive(path: Path) -> None:
    """`torch.save` gives each record a CRC, which `torch.load` does not look at."""
    with zipfile.ZipFile(path) as archive:
        # All are zero if they were switched off with `torch.serialization.set_crc32_options`.
        if any(record.CRC for record in archive.infolist()) and (bad := archive.testzip()):
            raise _damaged(path, f"its record {bad} fails the file's own checksum")


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"checkpoint {path} is damaged: {cause}; copy or download it again")
