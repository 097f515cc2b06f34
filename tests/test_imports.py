"""Imports run one way, as docs/architecture.md says."""

import ast
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRAMEWORKS = {"timm", "lightning", "hydra", "omegaconf"}
FORBIDDEN = {
    "training": {"cli"},
    "models": {"cli", "training", "media"} | FRAMEWORKS - {"timm"},
    "media": {"cli", "training", "models", "ops"} | FRAMEWORKS,
    "ops": {"cli", "training", "models", "media"} | FRAMEWORKS,
}


def imported(file):
    """The libraries, and the folders of ours, that the file imports anywhere."""
    package = ".".join(("widekernel", *file.parent.relative_to(ROOT).parts))
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {name.removeprefix("widekernel.").partition(".")[0] for name in names}


def test_relative_and_late_imports_are_seen():
    assert imported(ROOT / "cli" / "predictors" / "classes.py") >= {"cli", "training", "models", "media", "ops", "tqdm"}


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_no_import_runs_the_wrong_way(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    assert {file: wrong for file in files if (wrong := imported(file) & FORBIDDEN[folder])} == {}


def test_pyproject_lists_every_source_folder():
    """A wheel silently lacks a folder that is not listed."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    found = {
        ".".join((package, *file.parent.relative_to(ROOT / folder).parts))
        for package, folder in settings["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert set(settings["packages"]) == found
    assert {file.parent.name for file in ROOT.glob("*/__init__.py")} == set(settings["package-dir"].values())
