import json
from collections import Counter

import pytest
from PIL import Image
from widekernel.media.plots.confusion_matrix import draw_confusion
from widekernel.training.engine.run_folder import RunFolder
from widekernel.training.tasks.class_report import report_classes


def test_figures_of_each_class(tmp_path):
    folder = RunFolder(tmp_path)
    report_classes(["=1+1", "猫", "absent", "missed"], [0, 0, 0, 1, 3], [0, 0, 1, 1, 0], folder)
    figures = [list(row.values()) for row in json.loads(folder.class_figures.read_bytes())]
    assert figures == [
        ["=1+1", 3, 2 / 3, 2 / 3, 2 / 3, {"=1+1": 2, "猫": 1}],
        ["猫", 1, 1.0, 0.5, 2 / 3, {"猫": 1}],
        ["absent", 0, None, None, None, {}],
        ["missed", 1, 0.0, None, 0.0, {"=1+1": 1}],
    ]
    assert Image.open(folder.confusion).format == "PNG"


def test_true_classes_are_the_rows():
    plot = draw_confusion(["a", "b"], Counter({(0, 1): 5, (1, 1): 5})).convert("L")
    right = plot.width - 30
    dark = [[plot.getpixel((right - 90 + 48 * x, 36 + 48 * y)) < 128 for x in range(2)] for y in range(2)]
    assert dark == [[False, True], [False, True]]


@pytest.mark.parametrize("classes", [1, 100, 21_841])
def test_the_plot_stays_small(classes):
    names = [f"{index} " + "long name " * 20 for index in range(classes)]
    assert max(draw_confusion(names, Counter((index, index) for index in range(classes))).size) < 2400
