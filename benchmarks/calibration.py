"""What pretrained models lose after `qat.calibrate` alone, with all its methods and without each."""

import argparse
import copy
import functools
import time
import warnings
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import scoring
from timing import machine

import qat

#: The model, the scheme, the runtime and the settings.
CASES: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "mobilenet_v3": ("MobileNetV3-Small", "auto", "onnxruntime", {}),
    "resnet18": ("ResNet-18", "auto", "onnxruntime", {}),
    "resnet18_4_bits": ("ResNet-18", "static", "onnxruntime", {"weight_bits": 4}),
    "mobilenet_v2_4_bits": ("MobileNetV2", "static", "onnxruntime", {"weight_bits": 4}),
    "mobilenet_v2_litert": ("MobileNetV2", "auto", "litert", {}),
    "efficientnet_litert": ("EfficientNet-B0", "auto", "litert", {}),
    "mobilenet_v3_litert": ("MobileNetV3-Small", "auto", "litert", {}),
    "vit": ("ViT-Tiny", "auto", "onnxruntime", {}),
    "smollm2": ("SmolLM2", "auto", "onnxruntime", {}),
    "smollm2_dynamic": ("SmolLM2", "dynamic", "onnxruntime", {}),
    "smollm2_4_bits": ("SmolLM2", "auto", "onnxruntime", {"weight_bits": 4, "group_size": 32}),
    "distilgpt2": ("distilgpt2", "auto", "onnxruntime", {}),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "all": {},
    "no-equalize": {"equalize": False},
    "no-rounding": {"tune_rounding": False},
    "no-bias-correction": {"correct_bias": False},
    "min-max": {"calibration": "min_max"},
    "percentile": {"calibration": "percentile"},
    "no-weight-ranges": {"weight_observer": "current"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--images", type=Path, help="a folder of ImageNet photos, each named after its class's index")
    parser.add_argument("--texts", type=Path, nargs="+", help="the text to calibrate on, and then those to score on")
    parser.add_argument("--variants", nargs="+", default=["all"], choices=VARIANTS)
    parser.add_argument("--files", action="store_true", help="export, and score the file in place of the simulation")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{machine()}\nA classifier's cells: top-1 lost, same top class, KL. For each text: perplexity, KL.\n")

    @functools.lru_cache(1)
    def load(name: str) -> scoring.Subject:
        if name in scoring.LANGUAGE_MODELS:
            return scoring.language_model(name, options.texts[0], options.texts[1:])
        return scoring.classifier(name, options.images)

    for case in options.cases:
        name, scheme, runtime, settings = CASES[case]
        subject, preset = load(name), qat.QConfig.dynamic if scheme == "dynamic" else qat.QConfig.static
        for variant in options.variants:
            qconfig, example = (
                replace(preset(**settings, **VARIANTS[variant]), scheme=scheme),
                subject.calibration[0][:1],
            )
            model = qat.prepare(copy.deepcopy(subject.model), qconfig, example, runtime=runtime)
            start = time.perf_counter()
            run = qat.calibrate(model, subject.calibration).eval()
            seconds = time.perf_counter() - start
            with TemporaryDirectory() as folder:
                if options.files:
                    path = Path(folder, "model.tflite" if runtime == "litert" else "model.onnx")
                    qat.export(model, path, example, runtimes=runtime)
                    run = qat.load(path)
                print(f"| {case} | {variant} | {seconds:.0f} s | {subject.score(run)} |", flush=True)


if __name__ == "__main__":
    main()
