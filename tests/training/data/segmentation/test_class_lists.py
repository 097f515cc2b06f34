from pathlib import Path

import pytest
from widekernel.errors import InputError
from widekernel.media.image.masks import colour_code
from widekernel.training.data.segmentation.class_lists import read_class_list

NAMES = ["sky", "café wall", "route 66"]
COLOURS = [(0, 0, 255), (128, 64, 1), (7, 7, 7)]


def read(text, encoding="utf-8"):
    Path("classes.txt").write_bytes(text.encode(encoding))
    return read_class_list(Path("classes.txt"))


def table(row):
    rows = enumerate(zip(NAMES, COLOURS, strict=True))
    return "".join(row.format(n=n, name=name, r=r, g=g, b=b) + "\r\n" for n, (name, (r, g, b)) in rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "row", ["{name}", " {name}\t\n", '"{name}"', "{n} {name}", "{n}: {name}", "{n},{name},,", "{name}: {n}"]
)
def test_names(row, encoding):
    found = read(table(row), encoding)
    assert (found.names, found.colours) == (NAMES, {})


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{name} {r} {g} {b}"),
        ("", "{r} {g} {b}\t{name}"),
        ("", "{n} {name} ({r}, {g}, {b})"),
        ("", "{name} #{r:02x}{g:02X}{b:02x}"),
        ("object, r, g, b\n", "{name}, {r}, {g}, {b}"),
        ("sep=;\nOur classes;;;\n;;;\nID;Class name;Red;Green;Blue\n", '{n};"{name}";{r}.0;{g}.0;{b}.0'),
        ("b,g,r,name,remarks\n", "{b},{g},{r},{name},checked"),
        ("label\tname\tcolor\n", "{n}\t{name}\t({r}, {g}, {b})"),
        ("# label:color_rgb:parts:actions\n", "{name}:{r},{g},{b}::"),
    ],
)
def test_colour_tables(header, row):
    found = read(header + table(row))
    assert found.names == NAMES
    assert found.colours == {colour_code(*colour): name for colour, name in zip(COLOURS, NAMES, strict=True)}


@pytest.mark.parametrize(
    "names", [["10 cent", "50 cent"], ["1 euro", "2 euro"], ["red", "green", "blue"], ["3", "1"], ["name label", "ink"]]
)
def test_names_that_look_like_something_else(names):
    assert read("\n".join(names)).names == names


def test_numbers_set_the_order():
    assert read("id name\n3 c\n0 a\n1 b\n255 void\n").names == ["a", "b", "2", "c"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "has 0"),
        ("a\nb\na", "line 3: the class 'a' is listed twice"),
        ("a\nb 1 2 3", "line 1: 'a' has no colour"),
        ("a 1 2 3\nb 1 2 3", r"line 2: \(1, 2, 3\) is 'a' already"),
        ("a 1 2 300", "0 to 255"),
        ("name,r,g,b\na,1,,3", "line 2: '1,,3' is no colour"),
        ("id,name\n0,a\n0,b", "line 3: the number 0 is taken"),
        ("id,name\n", "has 0"),
        ("1 " * 10**5, "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        '#####\n# IDX -R- -G- -B- -A-- VIS MSH LABEL\n0 0 0 0 0 0 0 "Clear"\n  4 255 0 0 0.5 1 1 "liver"',
        "#No. Label Name: R G B A\n0 Clear 0 0 0 0\n4\tliver\t255 0 0 255",
    ],
    ids=["ITK-SNAP", "Slicer"],
)
def test_the_label_files_of_volume_viewers(text):
    assert read(text).numbered == {0: "Clear", 4: "liver"}
