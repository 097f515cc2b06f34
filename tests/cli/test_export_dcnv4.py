import onnx
import onnxruntime
import torch
from accuracy import assert_close_to_exact, relative_error
from classifier_files import save_run_checkpoint
from dcnv4_cases import Case, draw, exact
from reference.weights import synthetic_input
from widekernel import ops
from widekernel.cli.main import main
from widekernel.ops.dcnv4 import onnx_form


def run_onnx(graph, *inputs):
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    feeds = {entry.name: tensor.numpy() for entry, tensor in zip(graph.graph.input, inputs, strict=True)}
    return torch.from_numpy(onnxruntime.InferenceSession(graph.SerializeToString(), options).run(None, feeds)[0])


def test_flash_internimage_agrees_at_another_batch_size_and_resolution(tmp_path):
    model = save_run_checkpoint(tmp_path / "best.ckpt", "flash_internimage_nano", widths=[16], depths=[1])
    assert main(["export", str(tmp_path / "best.ckpt"), "-o", str(tmp_path / "model.onnx")]) == 0
    images = synthetic_input((5, 3, 45, 70), 0)
    assert relative_error(run_onnx(onnx.load(tmp_path / "model.onnx"), images), model(images)) < 2e-5


def test_the_onnx_form_follows_every_setting():
    window = {"kernel_size": (4, 3), "stride": (2, 1), "padding": (1, 3), "dilation": (1, 2)}
    case = Case(size=(9, 7), groups=3, group_channels=5, offset_scale=1.5, remove_center=True, **window)
    tensors = draw(case)
    case.offsets(tensors[1])[0, 1, 2, 0, :2] = torch.tensor([[1e30, 0], [0, -1e9]])

    class Layer(torch.nn.Module):
        def forward(self, value, offset_mask):
            return ops.dcnv4(value, offset_mask, **case.options)

    with onnx_form.keep_operator():
        program = torch.export.export(Layer(), tuple(tensors[:2]))
    table = {torch.ops.widekernel.dcnv4.default: onnx_form.translate}
    graph = torch.onnx.export(program, opset_version=18, custom_translation_table=table, verbose=False).model_proto
    assert "GridSample" in {node.op_type for node in graph.graph.node}
    assert_close_to_exact(run_onnx(graph, *tensors[:2]), exact(tensors, case)[0], torch.float32)
