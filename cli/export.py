"""`widekernel export`: writes a classifier or a segmentation model for deployment, as safetensors or ONNX."""

from pathlib import Path

from ..media.files.publishing import check_not_an_input, check_output
from ..media.terminal import show
from .arguments import Parser, open_classifier

EXAMPLES = """examples:
  widekernel export RUN/checkpoints/best.ckpt -o model.onnx
  widekernel export RUN/checkpoints/best.ckpt -o model.safetensors
  widekernel export weights.pth --model unireplknet_t -o model.onnx

The file is written only if it gives the checkpoint's outputs. ONNX needs `pip install 'widekernel[onnx]'`."""


def main(argv: list[str]) -> int:
    options = _parser().read(argv)
    if isinstance(options, int):
        return options
    output: Path = options.output
    check_not_an_input(output, filter(None, [options.checkpoint, options.class_names]))
    check_output(output, overwrite=options.overwrite)

    from ..models.segmentation.segmenters import is_segmenter  # late, so that help and refusals do not wait for PyTorch
    from ..training.export import check_format, export

    check_format(output, options.fixed_size)
    classifier = open_classifier(options, segmenters=True)
    report = export(classifier, output, fixed_size=options.fixed_size, overwrite=options.overwrite)
    description = classifier.description
    size = f" ({output.stat().st_size / 1e6:.1f} MB)" if output.is_file() else ""
    classes = f"{len(description.class_names)} classes, " if description.class_names else ""
    show(
        f"Wrote {output}{size}: {description.model_name}, "
        f"{classes}{report.norms_after} of {report.norms_before} BatchNorm layers left"
    )
    if report.any_resolution is not None:
        free = classifier.sides if report.any_resolution else ()
        taken = _axes(classifier.input_size, free)
        given = _axes(report.output_shape, ())
        if is_segmenter(description.model_name):
            given = _axes((report.output_shape[0], *classifier.input_size[1:]), free)
        print(f"Input: images ({taken}). Output: logits ({given})")
    if description.multi_label:
        print("Multi-label: the sigmoid of each logit is that class's probability")
    print("Preprocessing:", ", ".join(f"{key} {value}" for key, value in description.preprocessing.items()))
    checks = ", ".join(f"{error:.1e} at {'x'.join(map(str, shape))}" for shape, error in report.errors.items())
    print(f"Relative error of {'onnxruntime' if output.suffix == '.onnx' else 'the file, read back'}: {checks}")
    return 0


def _axes(shape: tuple[int, ...], free: tuple[str, ...]) -> str:
    return ", ".join(["batch", *map(str, shape[: len(shape) - len(free)]), *free])


def _parser() -> Parser:
    parser = Parser("export", "Merge a model's branches, fold its BatchNorm, and write it out.", EXAMPLES)
    parser.add_classifier_arguments()
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=".onnx or .safetensors")
    parser.add_argument("--fixed-size", action="store_true", help="ONNX: fix the height and width, not the batch")
    parser.add_argument("--overwrite", action="store_true", help="replace an output file that exists")
    return parser
