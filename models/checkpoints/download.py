"""Fetches a weight file once, into PyTorch's hub folder."""

import hashlib
import http.client
import re
import shutil
import sys
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import timm.models._hub as timm_hub
import torch.hub
from timm.models import PretrainedCfg

from ...errors import InputError, UnavailableError
from .checkpoint import Checkpoint, checkpoint_of, read_checkpoint

_SILENCE_SECONDS = 30
_CHECKSUM_IN_NAME = re.compile(r"-([0-9a-f]{8,})\.\w+$")  # the start of the file's SHA-256, as torch.hub has it


def check_downloadable(record: PretrainedCfg) -> None:
    if record.has_weights or record.state_dict:
        return
    if not record.origin_url:
        raise UnavailableError(f"{record.architecture} has no pretrained weights; train it, or pass a checkpoint")
    name = f"{record.architecture}.{record.tag}"
    raise UnavailableError(
        f"the weights of {name} are on Google Drive only. Download {record.origin_url} and pass the file: "
        f"create_model({name!r}, checkpoint=FILE), or model.name={name} model.checkpoint=FILE"
    )


@contextmanager
def explaining_failures(name: str, record: PretrainedCfg | None) -> Iterator[None]:
    """Neither the Hub's messages nor urllib's say what was wanted."""
    try:
        yield
    except OSError as error:
        address = record and (f"https://huggingface.co/{record.hf_hub_id}" if record.hf_hub_id else record.url)
        origin = f" from {address}" if address else ""
        raise OSError(
            f"cannot fetch the weights of {name}{origin}: {' '.join(str(error).split()).rstrip('.')}. "
            "A file that you downloaded yourself can be given as the checkpoint"
        ) from error


def fetch_weights(record: PretrainedCfg, cache_dir: str | Path | None = None) -> Checkpoint:
    """The weights that a timm record points to. The sources rank as in timm, and share its caches."""
    if record.source == "local-dir":
        return checkpoint_of(timm_hub.load_state_dict_from_path(str(record.file)), Path(str(record.file)))
    if record.source != "hf-hub" and record.state_dict:
        return checkpoint_of(record.state_dict, Path("state_dict"))
    if record.source != "hf-hub" and record.file:
        return read_checkpoint(record.file)
    if not record.hf_hub_id:
        return _from_url(str(record.url), f"{record.architecture}.{record.tag}", cache_dir)
    if not record.hf_hub_filename:  # a repository in timm's own layout
        content = timm_hub.load_state_dict_from_hf(record.hf_hub_id, weights_only=True, cache_dir=cache_dir)
        return checkpoint_of(content, Path(record.hf_hub_id))
    repository, revision = timm_hub.hf_split(record.hf_hub_id)
    return read_checkpoint(
        timm_hub.hf_hub_download(repository, filename=record.hf_hub_filename, revision=revision, cache_dir=cache_dir)
    )


def _from_url(url: str, name: str, cache_dir: str | Path | None) -> Checkpoint:
    """A file that proves unusable is deleted, or every later call would meet it again."""
    file_name = PurePosixPath(urllib.parse.urlparse(url).path).name
    if "." not in file_name:  # such as "download", which many addresses share
        file_name = f"{name}-{hashlib.sha256(url.encode()).hexdigest()[:6]}.pth"
    try:
        path = Path(timm_hub.download_cached_file((url, file_name), False, sys.stderr.isatty(), cache_dir))
    except http.client.HTTPException as error:
        raise ConnectionError(f"the download broke off ({error!r})") from error
    try:
        if promised := _CHECKSUM_IN_NAME.search(path.name):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if not digest.startswith(promised[1]):
                raise InputError(f"the SHA-256 of {path.name} starts with {digest[: len(promised[1])]}")
        return read_checkpoint(path)
    except InputError as error:
        path.unlink(missing_ok=True)
        raise UnavailableError(
            f"the file from {url} is not the expected one, and was deleted: {error}. Try again, or download it "
            "yourself and give it as the checkpoint"
        ) from error


def load_from_url(url: str, name: str, load: Callable[[Checkpoint], None]) -> None:
    """Calls `load` on the weights of the model `name`. A download is kept only if that succeeds."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / f"widekernel-{name}.pth"
    if path.exists():
        try:
            return load(read_checkpoint(path))
        except InputError as error:
            raise InputError(f"{error}. Delete the file to fetch it again") from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="download-", dir=path.parent) as folder:
            fetched = Path(folder) / path.name
            with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response, fetched.open("wb") as file:
                shutil.copyfileobj(response, file)
            load(read_checkpoint(fetched))
            fetched.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UnavailableError(
            f"cannot fetch the weights of {name} from {url}: {error}. Download that file and pass it: "
            f"create_model({name!r}, checkpoint=FILE)"
        ) from error
