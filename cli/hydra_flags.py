"""The flags of Hydra's that `train` and `eval` share. Importing it does not load PyTorch."""

import argparse
from collections.abc import Callable

import yaml
from omegaconf import OmegaConf

from ..errors import InputError
from ..media.terminal import show
from ..training.config.overrides import compose_with_hydra, split_overrides, to_dict
from ..training.config.schema import JobConfig

HELP = """  --config-dir, -cd DIR      a folder with your own groups and experiments
  --import MODULE            import your module first, as imports=[MODULE] does
  --cfg, -c job|hydra|all    print the settings and stop; --package, -p KEY prints one part
"""


def read_flags(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The flags that say what to do, and the arguments that make the config."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=("job", "hydra", "all"))
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")  # a job's settings always are
    parser.add_argument("-cd", "--config-dir", action="append", default=[])  # or it would be read as -c d
    try:
        flags, arguments = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from error
    if (flags.package or flags.resolve) and not flags.cfg:
        raise InputError("--package and --resolve need --cfg job")
    return flags, [*arguments, *(f"--config-dir={folder}" for folder in flags.config_dir)]


def show_config(
    name: str, flags: argparse.Namespace, arguments: list[str], configure: Callable[[dict[str, str]], JobConfig]
) -> None:
    overrides = split_overrides(arguments)
    settings = {} if flags.cfg == "hydra" else to_dict(configure(overrides))
    if flags.cfg != "job":
        settings["hydra"] = OmegaConf.to_container(compose_with_hydra(name, overrides).hydra, enum_to_str=True)
    for key in flags.package.split(".") if flags.package else ():
        if not isinstance(settings, dict) or key not in settings:
            raise InputError(f"--package {flags.package} is not in the config")
        settings = settings[key]
    show(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).removesuffix("...\n").rstrip("\n"))
