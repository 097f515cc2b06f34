"""From the `data` keys to patches for training and whole volumes for scoring."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ....errors import InputError
from ....media.volume.nifti import UnreadableVolume
from ....models import Description
from ..problems import first_few, nothing_left, report_unreadable
from ..splitting import Purpose, existing_root
from .cache import VolumeCache, cache_root
from .classes import check_same_meaning, check_values, choose_classes
from .config import GENERATED, SYNTHETIC, VolumeData
from .generated import write_generated
from .layouts import Case, find_cases
from .patches import Patches
from .plan import Plan
from .planning import choose_plan
from .prepared import WholeVolumes, prepare_cases
from .survey import Survey, survey_cases, usual_channels

logger = logging.getLogger(__name__)


class Volumes(NamedTuple):
    plan: Plan
    class_names: list[str]
    train: Patches | None
    validation: WholeVolumes
    unreadable: list[str]


def read_volumes(config: VolumeData, purpose: Purpose, trained: Description | None, show_progress: bool) -> Volumes:
    """The plan and the classes are those of `trained`, or else chosen from the data."""
    root = _root(config)
    cases, cache = find_cases(root, purpose, config.val_fraction), VolumeCache(config.cache_dir, root)
    surveys, problems = survey_cases([*cases.train, *cases.validation], cache, show_progress)
    problems = cases.problems + problems
    if trained:
        plan, names = Plan.recorded_in(trained.preprocessing), trained.class_names
        check_same_meaning(dict(zip(plan.label_values, names, strict=True)), root, cases.facts)
        plan.check_channel_order(cases.facts.modalities)
    else:
        seen = _usable(root, cases.train or cases.validation, surveys, problems)
        channels = usual_channels([surveys[case] for case in seen], len(cases.facts.modalities))
        classes = choose_classes(root, cases.facts, surveys)
        typical = [surveys[case] for case in seen if surveys[case].channels == channels]
        plan, names = choose_plan(typical, list(classes), cases.facts.modalities, config), list(classes.values())
    for case, survey in list(surveys.items()):
        try:
            plan.check_fits(case.images[0], survey.channels, survey.shape, survey.spacing)
        except UnreadableVolume as error:
            problems.append(str(error))
            del surveys[case]
    validation = _usable(root, cases.validation, surveys, problems)
    train = _usable(root, cases.train, surveys, problems) if cases.train else []
    report_unreadable(problems)
    check_values(plan.label_values, cases.facts, surveys)
    for split, members in (("training", train), ("validation", validation)):
        held = {value for case in members for value in surveys[case].values}
        absent = [name for value, name in zip(plan.label_values[1:], names[1:], strict=True) if value not in held]
        if members and len(absent) == len(names) - 1:
            raise InputError(f"the {len(members)} {split} volume(s) of {root} hold no class but the background")
        if members and absent:
            logger.warning("no %s volume holds %s", split, first_few(absent))

    entries = prepare_cases(surveys, plan, cache, show_progress)
    size = sum(entry.stat().st_size for entry in entries.values())
    logger.info("%d preprocessed volumes take %s MB in %s", len(entries), f"{size / 1e6:,.1f}", cache.folder)
    period = config.batch_size if config.name == SYNTHETIC else None
    patches = Patches([entries[case] for case in train], plan, config, period) if train else None
    return Volumes(
        plan, names, patches, WholeVolumes(validation, [entries[case] for case in validation], plan), problems
    )


def _root(config: VolumeData) -> Path:
    if config.name not in (GENERATED, SYNTHETIC):
        return existing_root(config.root)
    if config.root is not None:
        raise InputError(f"data={config.name} reads no files of yours; for {config.root} add data=volumes")
    return write_generated(cache_root(config.cache_dir))


def _usable(root: Path, cases: Sequence[Case], surveys: Mapping[Case, Survey], problems: Sequence[str]) -> list[Case]:
    if not (usable := [case for case in cases if case in surveys]):
        raise nothing_left(f"none of the {len(cases)} volume(s) in a split of {root} can be used", problems[::-1])
    return usable
