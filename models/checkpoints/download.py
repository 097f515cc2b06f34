"""Fetches a weight file once, into PyTorch's hub folder."""

import http.client
import shutil
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path

import torch.hub

from ...errors import InputError, UnavailableError
from .checkpoint import Checkpoint, read_checkpoint

_SILENCE_SECONDS = 30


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
