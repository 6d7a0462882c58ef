"""One contestant on one cell, as a process that takes a turn whenever it is sent a line. Each imports only its own."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from cells import CELLS, Cell

THREADS = len(os.sched_getaffinity(0))
SECONDS_PER_TURN = 0.4
Step = Callable[[], np.ndarray | None]


def import_openvino():
    sys.modules["openvino_telemetry"] = None  # which would report each use to its makers
    import openvino

    return openvino


def pytorch(name: str, precision: str, cell: Cell, folder: Path) -> Step:
    import torch

    import plainnet
    from plainnet.nets.architectures import ARCHITECTURES

    torch.manual_seed(0)
    if cell.task == "training":
        net = plainnet.build(cell.network)
        x = torch.randn(cell.batch, 3, *[ARCHITECTURES[net.architecture].size] * 2)
        target = torch.randint(10, (cell.batch,))
    else:
        with torch.device("meta"):
            net = plainnet.build(cell.network).eval()
        net.load_state_dict(torch.load(folder / "weights.pt"), assign=True)
        x = torch.from_numpy(np.load(folder / "images.npy")[: cell.batch])
    if name == "plainnet":
        net = plainnet.accelerate(net, precision, frozen=cell.task != "training")
    else:
        net = net.to(memory_format=torch.channels_last)
        if precision == "bf16" and cell.task == "inference":
            net = net.bfloat16()
            x = x.bfloat16()
        if name == "PyTorch compiled":
            net = torch.compile(net, options={"freezing": cell.task == "inference"})
        x = x.contiguous(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(net.parameters(), 1e-3, 0.9, fused=True) if cell.task == "training" else None

    def step() -> np.ndarray | None:
        if cell.task == "inference":
            with torch.no_grad():
                return net(x).float().numpy()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = torch.nn.functional.cross_entropy(net(x), target)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return None

    return step


def onnx_runtime(precision: str, x: np.ndarray, folder: Path) -> Step:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_free_dimension_override_by_name("batch", len(x))
    session = onnxruntime.InferenceSession(folder / "net.onnx", options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def openvino(precision: str, x: np.ndarray, folder: Path) -> Step:
    core = import_openvino().Core()
    model = core.read_model(folder / ("int8.xml" if precision == "int8" else "net.onnx"))
    model.reshape(x.shape)
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32"}
    request = core.compile_model(model, "CPU", hints).create_infer_request()
    return lambda: request.infer(x, share_inputs=True)[0]


def ncnn(precision: str, x: np.ndarray, folder: Path) -> Step:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = THREADS
    net.opt.use_bf16_storage = precision == "bf16"
    net.opt.use_vulkan_compute = False
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = False
    net.load_param(str(folder / "net.ncnn.param"))
    net.load_model(str(folder / "net.ncnn.bin"))

    def one(image: np.ndarray) -> np.ndarray:  # it has no batches
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image).clone())
            return np.array(extractor.extract("out0")[1])

    return lambda: np.stack([one(image) for image in x])


def mnn(precision: str, x: np.ndarray, folder: Path) -> Step:
    import MNN

    interpreter = MNN.Interpreter(str(folder / "net.mnn"))  # quicker than its Module API
    session = interpreter.createSession(
        {"numThread": THREADS, "precision": "high" if precision == "float32" else "low"}
    )
    source = interpreter.getSessionInput(session)
    interpreter.resizeTensor(source, x.shape)
    interpreter.resizeSession(session)

    def step() -> np.ndarray:
        source.copyFrom(MNN.Tensor(x.shape, MNN.Halide_Type_Float, x, MNN.Tensor_DimensionType_Caffe))
        interpreter.runSession(session)
        return np.array(interpreter.getSessionOutput(session).getNumpyData())

    return step


def take_turn(step: Step) -> float:
    seconds = []
    while sum(seconds) < SECONDS_PER_TURN:
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def main(contestant: str, cell: Cell, folder: Path) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some of the libraries print
    name, precision = contestant.rsplit(" ", 1)
    with redirect_stdout(sys.stderr):
        if runtime := {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino, "ncnn": ncnn, "MNN": mnn}.get(name):
            step = runtime(precision, np.load(folder / "images.npy")[: cell.batch].copy(), folder)
        elif cell.size:
            import perceptual

            step = perceptual.make_step(name, precision, cell)
        else:
            step = pytorch(name, precision, cell, folder)
        output = step()
        error = None
    if isinstance(output, float):  # a loss, which is set against that of the first to run: plainnet's exact one
        if not (first := folder / f"{cell.title}.txt").exists():
            first.write_text(repr(output))
        error = abs(output / float(first.read_text()) - 1)
    elif output is not None:
        expected = np.load(folder / "expected.npy")[: cell.batch]
        error = float(np.linalg.norm(output[: len(expected)] - expected) / np.linalg.norm(expected))
    print(json.dumps(error), file=answers)
    for _ in sys.stdin:
        seconds = take_turn(step)
        status = Path("/proc/self/status").read_text()
        print(json.dumps([seconds, int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6]), file=answers)


if __name__ == "__main__":
    main(sys.argv[1], CELLS[sys.argv[2]], Path(sys.argv[3]))
