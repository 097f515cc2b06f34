"""Label lists of videos: the forms in which Kinetics is passed around, and those of a spreadsheet."""

import csv
import functools
import io
import logging
import os
import re
from pathlib import Path

from ....errors import InputError
from ....media.files.listing import list_entries
from ....media.files.text import read_text
from ....media.image.images import is_image
from ..catalogue import class_name
from ..label_table import Row, parse_list
from .stored_videos import CLIP_SUFFIXES, VIDEOS, is_frame_folder, is_video, list_videos

logger = logging.getLogger(__name__)

_SAMPLED_LINES = 50
_KINETICS_HEADINGS = {"youtube_id", "time_start", "time_end"}
_FILE_AND_LABEL = re.compile(rf'"?(.+?(?:{"|".join(map(re.escape, CLIP_SUFFIXES))}))"?(?: +([^ ,;|\t].*))?', re.I)


class VideoListParser:
    """Tells the forms apart by their first lines. `folder` is where the paths start, if not beside the list."""

    def __init__(self, folder: str | None, path_column: str | None = None) -> None:
        self.folder, self.path_column = folder, path_column
        self._index = functools.cache(_index_by_stem)  # both splits share one walk

    def __call__(self, path: Path, label_column: str | None) -> list[Row]:
        folder = self.folder or str(path.parent)

        text = read_text(path)
        lines = [(number, line.strip()) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
        for number, line in lines[:_SAMPLED_LINES]:  # titles may stand above the header
            if set(map(_heading, re.split("[,;\t]", line))) >= _KINETICS_HEADINGS:
                return _annotation_rows(path, text, number, self._index(folder))
        sample = [_split_at_spaces(line, folder) for _, line in lines[:_SAMPLED_LINES]]
        if 2 * sum(bool(label) for _, label in sample) <= len(sample):
            medium = VIDEOS._replace(is_sample=functools.partial(_is_clip, folder))
            return parse_list(path, label_column, medium, self.path_column, folder)
        logger.info("%s: each line is a path, a space and a label", path)
        rows = [Row(number, *_split_at_spaces(line, folder), None) for number, line in lines]
        if several := next((row for row in rows if re.fullmatch(r"\d+( +\d+)+", row.label)), None):
            raise InputError(f"{path}, line {several.line} has several labels ({several.label}); a video takes one")
        return rows


def _locate(folder: str, name: str) -> str:
    return os.path.join(folder, name.replace("\\", "/"))


def _is_clip(folder: str, name: str) -> bool:
    return is_video(name) or (bool(name) and is_frame_folder(_locate(folder, name)))


def _split_at_spaces(line: str, folder: str) -> tuple[str, str]:
    """`FILE LABEL`, `FOLDER LABEL` or `FOLDER FRAME_COUNT LABEL`. Paths and labels may hold spaces."""
    if found := _FILE_AND_LABEL.fullmatch(line):
        return found[1], class_name(found[2] or "")
    for gap in reversed(list(re.finditer(" +", line))):
        name, rest = line[: gap.start()].strip('"'), line[gap.end() :]
        if rest[0] not in ",;|\t" and not is_video(name) and _is_clip(folder, name):
            return name, class_name(_without_frame_count(rest, _locate(folder, name)))
    return line, ""


def _without_frame_count(text: str, frame_folder: str) -> str:
    """A number before words may belong to the label, as in "3 point shot", unless the folder has that many frames."""
    if not (found := re.fullmatch(r"(\d{1,9}) +(.+)", text)):
        return text
    if re.fullmatch(r"[\d ]+", found[2]):
        return found[2]
    frames = sum(map(is_image, list_entries(frame_folder)[1]))
    return found[2] if abs(int(found[1]) - frames) <= 1 else text  # tools that extract frames differ by one


def _index_by_stem(folder: str) -> dict[str, str]:
    return {path.stem: os.path.relpath(path, folder) for path in list_videos(folder)}


def _heading(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell)).casefold()


def _annotation_rows(path: Path, text: str, header_line: int, found: dict[str, str]) -> list[Row]:
    """Kinetics' own files name a stretch of a YouTube video. Downloaders save it as ID_START_END, or as ID."""
    above, lines = header_line - 1, io.StringIO(text, newline="").readlines()
    delimiter = max(",;\t", key=lines[above].count)
    reader = csv.DictReader(lines[above:], delimiter=delimiter, restval="", skipinitialspace=True)
    rows = []
    try:
        reader.fieldnames = [_heading(name) for name in reader.fieldnames or ()]
        for cells in reader:
            if identifier := cells["youtube_id"].strip():
                start, end = (int(float(cells[key])) for key in ("time_start", "time_end"))
                stem = f"{identifier}_{start:06d}_{end:06d}"
                file = found.get(stem) or found.get(identifier) or f"{stem}.mp4"
                label, split = cells.get("label", "").strip(), cells.get("split", "").strip().casefold()
                split = "val" if split == "validate" else split
                rows.append(Row(above + reader.line_num, file, class_name(label), split))
    except (csv.Error, KeyError, ValueError, OverflowError) as error:
        line = above + reader.line_num
        raise InputError(f"{path}, line {line} is not a row of Kinetics' annotations: {error}") from error
    if len({row.split for row in rows}) == 1:  # then the file's name says which split it is
        return [Row(row.line, row.path, row.label, None) for row in rows]
    return rows
