"""Calibration: finds ranges, equalization factors, GPTQ nudges and bias corrections from a sample of the data."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.planning.plan import Plan
from qat.engine.prepare import unwrapped
from qat.engine.simulation.handler import Handler
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.numerics.activations import as_observed, extremes
from qat.numerics.fitting import clipping
from qat.numerics.ranges import SEEN
from qat.support.distributed import many_ranks, over_ranks
from qat.support.eager import eagerly
from qat.support.errors import ConfigError
from qat.support.examples import Example, as_example
from qat.support.preserve import keeping_modes
from qat.support.progress import stage, tracked
from qat.support.pytree import tensors_in
from qat.tuning.calibration.equalization import ChannelStatistics
from qat.tuning.calibration.layer_by_layer import fit_layers
from qat.tuning.calibration.measuring import Measuring, by_channel
from qat.tuning.calibration.tape import Recording, Tape

#: The later passes need the data again. They get an even sample of the batches, within these bounds.
KEPT_BYTES = 1 << 27
KEPT_BATCHES = 64
#: About how many values of each tensor and batch go into its histogram.
_HISTOGRAM_VALUES = 1 << 19
_PRIMES = (1, 5, 11, 23, 47)
#: A range that is sensitive to clipping is clipped only to this share or less, which gains it a whole bit.
_WORTH_CLIPPING = 0.5
#: The layers are fitted on as many of those batches as this much memory holds the activations of, and on at least one.
HELD_BYTES = 1 << 30


class Sample:
    """Every n-th batch of a stream, with n doubling whenever there are too many."""

    def __init__(self) -> None:
        self.examples: list[Example] = []
        self.seen, self.stride = 0, 1

    def add(self, example: Example) -> None:
        if self.seen % self.stride == 0:
            self.examples.append(example)
            size = sum(tensor.nbytes for tensor in tensors_in(self.examples))
            if len(self.examples) > 1 and (size > KEPT_BYTES or len(self.examples) > KEPT_BATCHES):
                self.examples, self.stride = self.examples[::2], 2 * self.stride
        self.seen += 1


def examples_in(batches: Iterable[Any], network: nn.Module, verb: str) -> Iterator[Example]:
    """Each batch as a call of the network, on its device."""
    if isinstance(batches, Tensor):
        raise ConfigError(f"{verb} takes a list of batches, not one tensor. Pass [(x,)].")
    example = None
    for batch in batches:
        example = as_example(batch).placed_like(network)
        try:
            inspect.signature(network.forward).bind(*example.args, **example.kwargs)
        except TypeError as error:
            raise ConfigError(
                f"A batch for {verb} does not fit the model's forward ({error}). Pass the inputs without the "
                f"labels, as in {verb}(model, ((x,) for x, y in loader))."
            ) from None
        yield example
    if example is None and not many_ranks():
        raise ConfigError(f"{verb} got no batches. Pass at least one, as in {verb}(model, [(x,)]).")


@contextmanager
def undisturbed(simulation: Simulation) -> Iterator[None]:
    """Eval mode with no gradients and no autocast, in which ranges move only when they are told to."""
    no_autocast = torch.autocast(simulation.ranges.state.device.type, enabled=False)
    with (
        simulation.range_updates.manually(),
        simulation.intercepting(None),
        torch.no_grad(),
        no_autocast,
        eagerly(),
        keeping_modes(simulation.root),
    ):
        simulation.root.eval()
        yield


def _thinned(rows: Tensor) -> Tensor:
    """Every n-th value of each channel. n is prime, so that it does not keep hitting the same columns of an image."""
    stride = next((n for n in _PRIMES if rows.numel() <= n * _HISTOGRAM_VALUES), _PRIMES[-1])
    return rows[::stride] if len(rows) > rows.shape[2] else rows[..., ::stride]


def _sensitive_to_clipping(plan: Plan) -> set[int]:
    """The 8-bit quantizers that only linear layers read.

    In a transformer their largest values matter far more than their squares say, as with the first token's.
    """
    others = {e.quantizer for s in plan.sites for e in s.inputs if not (s.weighted and s.weighted.kind == "product")}
    read = {entry.quantizer for site in plan.sites for entry in site.inputs} - others
    return {i for i in read if plan.quantizers[i].spec.calibration == "mse" and plan.quantizers[i].spec.steps >= 255}


class _Calibration:
    """The passes of one calibration. `calibrate_on` runs them in order."""

    def __init__(self, simulation: Simulation, call: Callable[..., Any]) -> None:
        self.simulation, self.ranges, self.call = simulation, simulation.ranges, call
        self.sample = Sample()
        self.tapes: list[Tape] = []

    def run(self, example: Example, observing: bool = False, tape: Tape | None = None, **shown: Any) -> None:
        """One forward pass in float. `shown` are the functions that `Measuring` takes."""
        simulation = self.simulation

        def handler() -> Handler:
            with tape.paused() if tape else nullcontext():
                measuring = Measuring(Quantizing(simulation, observing), **shown)
            return Recording(measuring, tape) if tape else measuring

        # Observing also unrolls recurrent layers over their time steps, which exposes the values inside them.
        with simulation.switched(observe=True, fake_quant=False), simulation.handled_by(handler), tape or nullcontext():
            example.placed_like(simulation.root)(self.call)

    def find_extremes(self, examples: Iterable[Example]) -> None:
        """Sets min-max ranges and the equalization factors, in the only pass over all the data."""
        adjustments, statistics = self.simulation.adjustments, ChannelStatistics(self.simulation)
        adjustments.restart({}, {})
        shown: Any = {"activation": statistics.activation, "weight": statistics.weight, "call": statistics.call}
        with self.simulation.samples.from_calibration():
            for example in tracked("  finding the ranges", examples):
                self.sample.add(example)
                self.run(example, observing=True, **shown)
        adjustments.restart(*statistics.factors())
        for quantizer, each in adjustments.factors.items():
            self.ranges.pending[quantizer, :SEEN] = statistics.ends(quantizer, each.values)
        # The weights were observed without the factors, so `clip_weights` observes them again.
        self.ranges.pending[self.ranges.activations :, :SEEN] = -torch.inf
        self.simulation.range_updates.commit(restart=True)
        self.weights, self.rarely_firing = statistics.weights, statistics.rarely_firing

    def clip_weights(self) -> None:
        """Restarts the weights' observers from the present weights. Learned ranges start at the least squared error."""
        simulation, quantizing = self.simulation, Quantizing(self.simulation)
        self.ranges.state[self.ranges.activations :] = 0
        for example in self.sample.examples[:1] if simulation.index.weight_entries else ():
            self.run(example, observing=True)
        self.ranges.pending[: self.ranges.activations, :SEEN] = -torch.inf
        simulation.range_updates.commit(restart=False)
        for id, entry in simulation.index.weight_entries.items():
            site = simulation.index.active[id]
            assert site.layer is not None
            spec = site.layer.spec
            folded = site.layer.fold is not None and not spec.per_channel
            if entry in simulation.index.learned and id in self.weights and not (folded or spec.group_size):
                rows = quantizing.equalized(site, self.weights[id]).reshape(self.ranges.sizes[entry], -1)
                self.ranges.set_peaks(entry, clipping.weight_peaks(rows, spec))

    def clip_activations(self) -> None:
        """Narrows the activation ranges from histograms. The same pass records the tapes."""
        simulation, ranges = self.simulation, self.ranges
        lows, highs, seen = (column.tolist() for column in ranges.bounds(slice(ranges.activations)))
        spans = {
            index: (min(lows[index], 0.0), max(highs[index], 0.0))
            for index, quantizer in enumerate(simulation.plan.quantizers)
            if seen[index] and quantizer.spec.calibration != "min_max" and quantizer.spec.fixed_range is None
            if lows[index] < highs[index] and not (quantizer.spec.calibration == "mse" and index in self.rarely_firing)
        }
        grids = ranges.grids()[0]
        counts = {index: grids.new_zeros(clipping.BINS, dtype=torch.double) for index in spans}
        #: The sums of the batches' (-min, max), and their number.
        typical = {index: grids.new_zeros(3) for index in spans}
        found: dict[int, Tensor] = {}

        def count(quantizer: int, x: Tensor) -> None:
            if quantizer in spans:
                factors = simulation.adjustments.factors.get(quantizer)
                rows = by_channel(x, factors.axis) if factors else x.reshape(-1, 1, 1)
                grid = grids[quantizer]
                scales = factors.values[:, None] if factors else None
                outermost = torch.stack((rows.amin((0, 2)), rows.amax((0, 2))))[..., None].float()
                if (ends := extremes(as_observed(outermost, grid, scales))).isfinite().all():
                    sample = as_observed(_thinned(rows).float(), grid, scales)
                    counts[quantizer] += clipping.histogram(sample, *spans[quantizer]) * (x.numel() / sample.numel())
                    found[quantizer] = torch.maximum(found.get(quantizer, ends), ends)

        recurrent = any(site.sweeps for site in simulation.plan.sites)
        room = HELD_BYTES if simulation.adjustments.tunable or simulation.adjustments.correctable else 0
        for example in tracked("  clipping", self.sample.examples if spans or room else ()):
            tape = Tape() if room > 0 else None
            self.run(example, observing=recurrent, tape=tape, activation=count)
            if tape is not None:
                self.tapes.append(tape)
                room -= tape.held_bytes()
            for quantizer in list(found):
                typical[quantizer] += torch.cat((found.pop(quantizer), grids.new_ones(1)))
        ranges.discard()
        over_ranks(counts.values())
        over_ranks(typical.values())
        sensitive = _sensitive_to_clipping(simulation.plan)
        for index, span in spans.items():
            if counts[index].sum() > 0:
                ends = clipping.activation_ends(counts[index].cpu(), *span, simulation.plan.quantizers[index].spec)
                if index in sensitive and ends.sum() > _WORTH_CLIPPING * (span[1] - span[0]):
                    continue
                ranges.clip(index, ends.to(grids.device), typical[index][:2] / typical[index][2])


def calibrate_on(simulation: Simulation, examples: Iterable[Example], call: Callable[..., Any]) -> None:
    """Calibrates by running `call` on the examples. If it fails, the ranges and the adjustments are restored."""
    ranges, adjustments = simulation.ranges, simulation.adjustments
    if ranges.state.is_mps:
        raise ConfigError("Calibration sums in float64, which MPS lacks. Move the model to the CPU for it.")
    before = ranges.state.clone(), adjustments.state.clone(), adjustments.nudges
    ranges.discard()
    try:
        with undisturbed(simulation):
            calibration = _Calibration(simulation, call)
            calibration.find_extremes(examples)
            calibration.clip_weights()
            calibration.clip_activations()
            with simulation.switched(observe=False, fake_quant=True):
                fit_layers(simulation, calibration.tapes)
    except BaseException:
        ranges.state.copy_(before[0])
        adjustments.load(*before[1:])
        raise
    finally:
        ranges.discard()


def calibrate[Model: nn.Module](model: Model, batches: Iterable[Any]) -> Model:
    """Fits a prepared model's quantization to sample data, without training.

    It equalizes channels (as in SmoothQuant), clips the ranges, rounds the weights with GPTQ and corrects biases, each
    where the qconfig allows it. The results apply only while fake quantization is on: the weights, the BN statistics
    and the float function stay as they are.

    It runs in eval mode, so it needs trained weights and BN statistics. Call it on every rank, as the statistics cover
    all of them.

    Args:
        model: A prepared model. It is changed in place, and returned.
        batches: The model's inputs without labels. Each is a tensor, a tuple of arguments or a dict of keywords. They
            are read once, and a few hundred varied samples are enough.

    Example:
        >>> import qat, torch
        >>> data = [(torch.randn(32, 8), torch.randn(32, 2)) for _ in range(8)]
        >>> model = qat.prepare(torch.nn.Linear(8, 2), example_inputs=data[0][0])
        >>> model = qat.calibrate(model, ((x,) for x, y in data))
    """
    network = unwrapped(model)
    with stage("Calibrating"):
        calibrate_on(simulation_of(model), examples_in(batches, network, "calibrate"), network)
    return model
