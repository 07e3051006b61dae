"""Long work shows on a terminal, and nowhere else."""

import io
import sys

from nets import Net, images

import qat


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_calibration_and_export_show_their_progress_only_on_a_terminal(monkeypatch, capsys):
    model = qat.calibrate(qat.prepare(Net(), None, images()), [images()])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    qat.export(qat.calibrate(model, [images()]), "model.onnx", images())
    assert sys.stderr is terminal
    for line in ("Calibrating", "fitting the layers", "writing model.onnx", "checking model.onnx in onnxruntime"):
        assert line in terminal.getvalue()
