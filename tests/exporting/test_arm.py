"""Our files in the aarch64 builds of ONNX Runtime and LiteRT, under qemu. docs/architecture.md has the set-up."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
from nets import Net, calibrated, images, relative_error, uneven
from torch import nn

import qat

ROOT = Path(os.environ.get("QAT_ARM_ROOT", "/nonexistent"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("qemu-aarch64") and ROOT.is_dir()), reason="needs qemu and QAT_ARM_ROOT"),
]

#: ONNX Runtime picks its kernels by this file, which qemu looks for in the sysroot first.
CPU_INFO = """processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1

"""
PROGRAMS = {
    "onnxruntime": "import onnxruntime; y = onnxruntime.InferenceSession('model.onnx').run(None, {'input': x})[0]",
    "litert": "from ai_edge_litert.interpreter import Interpreter; "
    "y = Interpreter('model.tflite').get_signature_runner()(input=x)['output']",
}


@pytest.mark.parametrize(("runtime", "file"), [("onnxruntime", "model.onnx"), ("litert", "model.tflite")])
def test_an_arm_cpu_gives_the_simulations_result(runtime, file):
    plain, x = nn.Sequential(*uneven(nn.Hardswish)[:4], nn.Conv2d(16, 3, 1), Net()), images(16)
    expected = plain.eval()(x)
    model = calibrated(plain, x, runtime=runtime, target="arm")
    qat.export(model, file, x)
    numpy.save("x.npy", x.numpy())

    sysroot = ROOT / "aarch64-conda-linux-gnu/sysroot"
    (sysroot / "proc").mkdir(exist_ok=True)
    (sysroot / "proc/cpuinfo").write_text(
        "".join(CPU_INFO.replace(": 0\n", f": {n}\n", 1) for n in range(os.cpu_count()))
    )
    code = "import numpy, platform; assert platform.machine() == 'aarch64'; x = numpy.load('x.npy'); "
    code += f"{PROGRAMS[runtime]}; numpy.save('y.npy', y)"
    command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", sysroot, ROOT / "bin/python", "-I", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    # A tie may round the other way there, which moves the result far less than quantization itself does.
    error = relative_error(torch.from_numpy(numpy.load("y.npy")), model(x))
    assert error <= 0.3 * relative_error(model(x), expected)
