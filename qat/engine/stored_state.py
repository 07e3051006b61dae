"""Stores the quantization state in a state dict, as a few tensors under `_qat.`."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from qat.config.schedule import Phase
from qat.engine.planning.plan import BESIDE_A_GATE, BY_MAPPING, SLOWER_IN_INT8, Layer, Plan
from qat.engine.simulation import learned_ranges
from qat.engine.simulation.adjustments import IS_SET, VALUE, Adjustments
from qat.engine.simulation.simulation import ATTRIBUTE, Simulation
from qat.support.errors import CheckpointError, first_line
from qat.support.torch_private import before_loading

#: Version 2 added the plan's `caching` and each site's `fused_into`.
#: Version 3 added `original`, a column of the ranges, and the plan's fields from `passing_ops` on.
#: Version 4 added the plan's `traced_in_eval` and `merged_adapters`.
#: Version 5 moved the nudges out of `adjustments`, added rows to that, and added the plan's `knows_gates`.
FORMAT_VERSION = 5
PREFIX = "_qat."
_SITES_SINCE_VERSION_3 = ("einsum", "tensordot", "baddbmm")
_OTHER_MODULES = "The checkpoint is from a model with other modules. Build the model that it is from."
_SWITCHES = ("observe", "fake_quant", "freeze_bn")


@functools.lru_cache(maxsize=4)
def _encoded(plan: Plan) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **asdict(plan)}, separators=(",", ":")).encode()


def phases_tensor(simulation: Simulation) -> Tensor:
    switches = [[getattr(phase, name) for name in _SWITCHES] for phase in simulation.phases.values()]
    return torch.tensor(switches, dtype=torch.uint8)


def save(simulation: Simulation) -> dict[str, Tensor]:
    """The state as tensors, with the plan as JSON bytes, so that any tool that stores or averages state dicts works.

    Each key is also an attribute of the simulation, since torch's distributed checkpoints look it up there.
    """
    simulation.range_updates.settle()
    simulation.adjustments.catch_up()
    return {
        "plan": torch.frombuffer(bytearray(_encoded(simulation.plan)), dtype=torch.uint8),
        "ranges": simulation.ranges.state.detach(),
        "adjustments": simulation.adjustments.state.detach(),
        "nudges": simulation.nudges,
        "phases": phases_tensor(simulation),
        "original": simulation.original.flags(),
    }


def _migrate_from_version_1(plan: dict[str, Any]) -> None:
    """Fills in `fused_into`, which version 1 recorded only in the note for `describe`."""
    ids = {f"into {site['name']}": site["id"] for site in plan["sites"]}
    for site in plan["sites"]:
        site["fused_into"] = ids[site["note"]] if site["status"] == "fused" else None


def _migrate_group_peaks(plan: dict[str, Any]) -> None:
    """Before version 5, the highest level set the number of multiples, even where the lowest was further out."""
    for spec in (site["layer"]["spec"] for site in plan["sites"] if site["layer"]):
        if spec["group_size"] and spec["limits"] and sum(spec["limits"]) < 0:
            spec["group_peak"] = spec["group_peak"] // spec["limits"][1] * -spec["limits"][0]


def _migrate_nudges(adjustments: Adjustments, earlier: Tensor) -> dict[str, Tensor]:
    """Before version 5, the nudges were floats at the end of the adjustments, and only small layers had them."""
    nudged = {
        id: math.prod(layer.shape)
        for id, layer in adjustments.tunable.items()
        if len(layer.shape) in (2, 4) and layer.spec.per_channel and not layer.spec.group_size
        if math.prod(layer.shape) <= 40_000 and math.prod(layer.shape[1:]) <= 512
    }
    kept = 1 + sum(adjustments.plan.factor_groups) + sum(adjustments.correctable.values())
    if len(earlier) != kept + sum(nudged.values()):
        raise CheckpointError(_OTHER_MODULES)
    state = torch.zeros_like(adjustments.state, device="cpu")
    state[:kept] = earlier[:kept]
    nudges = torch.zeros(len(adjustments.nudges), dtype=torch.float32 if earlier[kept:].any() else torch.int8)
    for id, rows in zip(nudged, earlier[kept:].split(list(nudged.values())), strict=False):
        if rows[0, IS_SET] > 0:
            nudges[adjustments.nudge_spans[id]] = rows[:, VALUE] / rows[:, IS_SET]
            state[adjustments.rows["nudge_units", id]] = 1.0
    return {"adjustments": state, "nudges": nudges}


def stored_plan(stored: Mapping[str, Tensor]) -> Plan:
    from pydantic import TypeAdapter

    try:
        document = json.loads(stored["plan"].cpu().numpy().tobytes())
        version = document.pop("format_version")
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"The checkpoint has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lightning-qat."
            )
        if version == 1:
            _migrate_from_version_1(document)
        if version < 5:
            _migrate_group_peaks(document)
        if version < 3:
            document["passing_ops"] = _SITES_SINCE_VERSION_3
        return TypeAdapter(Plan).validate_python(document)
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"The checkpoint's plan is damaged ({first_line(error)}). Use another.") from error


def _gained_a_level(earlier: Layer | None, layer: Layer | None) -> bool:
    """Before version 5, the presets left the lowest of few levels out, and a group's peak did not allow for it."""
    if earlier is None or layer is None or not layer.spec.is_lopsided:
        return False
    spec = replace(layer.spec, limits=earlier.spec.limits and layer.spec.limits, group_peak=earlier.spec.group_peak)
    return (earlier.shape, earlier.scheme, earlier.spec) == (layer.shape, layer.scheme, spec)


def _is_earlier_plan_of(earlier: Plan, plan: Plan) -> bool:
    """Whether an earlier release made `earlier` from the same model and settings, and planned otherwise.

    Before version 3 it knew fewer ops and fusions, so the two may differ in what they quantize. They may differ in how
    only where `auto` now picks another scheme, or a weight has one more level.
    """
    ours, theirs = plan.quantization(), earlier.quantization()
    new_reasons = {SLOWER_IN_INT8: bool(earlier.passing_ops), BESIDE_A_GATE: not earlier.knows_gates}
    replanned = {site.name for site in plan.sites if new_reasons.get(site.note)}
    if not earlier.knows_gates:
        layers = {site.name: site.layer for site in earlier.sites}
        replanned |= {site.name for site in plan.sites if _gained_a_level(layers.get(site.name), site.layer)}
    rules, earlier_rules = ({s.name: (s.rule, s.note == BY_MAPPING) for s in each.sites} for each in (plan, earlier))
    calls, earlier_calls = ({(call.module, call.method) for call in each.calls} for each in (plan, earlier))
    return (
        bool(earlier.passing_ops or replanned)
        and (earlier.roots, earlier_calls) == (plan.roots, calls)
        and all(rules.get(name, rule) == rule for name, rule in earlier_rules.items())
        and all(ours[name] == theirs[name] for name in (ours.keys() & theirs.keys()) - replanned)
    )


def load(simulation: Simulation, stored: Mapping[str, Tensor]) -> None:
    """Loads what `save` returned, after checking that its plan quantizes like the model's."""
    if (plan := stored_plan(stored)) != simulation.plan and _is_earlier_plan_of(plan, simulation.plan):
        simulation.replace_plan(plan)  # The weights were trained for that one.
    ours, theirs = simulation.plan.quantization(), plan.quantization()
    if list(ours.items()) != list(theirs.items()):
        differing = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
        raise CheckpointError(
            "The checkpoint was trained with another model, mapping, runtime or target: they differ at "
            f"{', '.join(differing[:4]) or 'the order of their sites'}. Use the settings that it was trained "
            "with, or load it with qat.restore, which takes them from the checkpoint."
        )
    if "original" not in stored:
        # Before version 3. Whether these weights were trained quantized is not known, and they usually were.
        stored = {**stored, "original": torch.tensor([1, 0]), "ranges": nn.functional.pad(stored["ranges"], (0, 1))}
    adjustments = simulation.adjustments
    if "nudges" not in stored:
        stored = {**stored, **_migrate_nudges(adjustments, stored["adjustments"].cpu())}
    states = {"ranges": simulation.ranges.state, "adjustments": adjustments.state, "nudges": adjustments.nudges}
    if len(stored["phases"]) != len(simulation.phases) or any(stored[k].shape != v.shape for k, v in states.items()):
        raise CheckpointError(_OTHER_MODULES)
    with torch.no_grad():
        simulation.ranges.state.copy_(stored["ranges"])
    adjustments.load(stored["adjustments"], stored["nudges"])
    simulation.ranges.discard()
    simulation.original.load(stored["original"])
    phases = (Phase(*map(bool, switches)) for switches in stored["phases"].tolist())
    simulation.load_phases(dict(zip(simulation.phases, phases, strict=True)))


def take(state_dict: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """Removes a simulation's entries from a state dict, and returns them."""
    keys = [key for key in state_dict if key.startswith(prefix + PREFIX)]
    return {key.removeprefix(prefix + PREFIX): state_dict.pop(key) for key in keys}


def _add_to_state_dict(root: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    state_dict.pop(prefix + learned_ranges.PARAMETER, None)
    state_dict.update({prefix + PREFIX + key: value for key, value in save(vars(root)[ATTRIBUTE]).items()})


def _load_from_state_dict(root: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    simulation = vars(root)[ATTRIBUTE]
    # A float model's state dict has no such entries, and loads all the same.
    if stored := take(state_dict, prefix):
        load(simulation, stored)
    else:
        simulation.original.load(None)
    if simulation.range_steps is not None:
        state_dict[prefix + learned_ranges.PARAMETER] = torch.zeros_like(simulation.range_steps)


def keep_in_state_dict(simulation: Simulation) -> None:
    """Adds the hooks that make `state_dict` and `load_state_dict` include the quantization state."""
    root = simulation.root
    simulation.remove_on_detach(root.register_state_dict_post_hook(_add_to_state_dict))
    simulation.remove_on_detach(before_loading(root, _load_from_state_dict))
