import copy

import pytest
import torch
import torch.nn.functional as F
from nets import Wired, calibrated, exported, ranges, relative_error, sites, step
from torch import nn

import qat

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def linears(*names):
    return {name: nn.Linear(4, 4) for name in names}


def branching():
    return Wired(lambda m, x, left: m.out((m.a(x) if left else m.b(x * 2)).relu()), **linears("a", "b", "out"))


def test_an_unseen_branch_is_an_error_that_names_it():
    model = calibrated(branching(), X, True)
    with pytest.raises(qat.QatError, match=r"'mul'.*Add an example.*set_module_name"):
        model(X, False)


def test_an_unseen_module_is_an_error_unless_it_is_excluded():
    def build():
        return Wired(lambda m, x, left: m.a(x) if left else m.b(x), **linears(*"ab"))

    with pytest.raises(qat.QatError, match="module 'b'"):
        calibrated(build(), X, True)(X, False)
    model = calibrated(build(), X, True, mapping=qat.QConfigMapping().set_module_name("b", None))
    assert torch.equal(model(X, False), F.linear(X, model.b.weight, model.b.bias))


def test_a_functional_branch_never_takes_the_other_ones_range():
    parts = {name: nn.Parameter(torch.randn(4, 4)) for name in "ab"}
    model = calibrated(Wired(lambda m, x, left: F.linear(x, m.a if left else m.b), **parts), X, True)
    with pytest.raises(qat.QatError, match="not in the plan"):
        model(X, False)


def test_several_examples_cover_several_branches():
    plain, examples = branching(), [(X, True), (X, False)]
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), example_inputs=examples), examples).eval()
    for example in examples:
        assert relative_error(model(*example), plain(*example)) < 0.05
        exported(model, *example)


def test_a_module_called_twice_has_ranges_for_each_call():
    plain = Wired(lambda m, x: (m.a(x), m.a(x * 1000)), **linears("a"))
    model = calibrated(copy.deepcopy(plain), X)
    assert relative_error(model(X)[0], plain(X)[0]) < 0.02


def test_a_loop_may_run_longer_than_in_the_example():
    def forward(m, sequence):
        state = torch.zeros_like(sequence[0])
        for x in sequence:
            state = torch.tanh(m.cell(state) + x)
        return m.out(state)

    plain, sequence = Wired(forward, **linears("cell", "out")), torch.randn(9, 3, 4)
    model = qat.prepare(copy.deepcopy(plain), example_inputs=sequence[:2])
    qat.calibrate(model, [sequence]).eval()
    assert list(ranges(model)) == ["cell:linear input", "out:linear input"]
    assert relative_error(model(sequence), plain(sequence)) < 0.05
    exported(model, sequence)


def test_slices_of_one_parameter_in_a_loop_are_separate_layers():
    def forward(m, x):
        for weight in m.stack:
            x = F.linear(x, weight).relu()
        return x

    model = calibrated(Wired(forward, stack=nn.Parameter(torch.randn(3, 4, 4).abs())), X)
    assert exported(model, X)[0].ops["int8"]["QGemm"] == 3


@pytest.mark.parametrize("kept", [[1, 2], [0, 2], [0, 1], [2], []])
def test_a_dropped_layer_leaves_the_others_their_own_ranges(kept):
    def forward(m, x):
        x = first = m.first(x)
        for index, layer in enumerate(m.layers):
            if not m.training or index in m.kept:
                x = x + layer(x)
        return m.out(x + first)

    model = Wired(forward, layers=nn.ModuleList(linears(*"abc").values()), kept=[0, 1, 2], **linears("first", "out"))
    before = ranges(calibrated(model, X))
    model.kept = kept
    step(model.train(), X * 5)
    moved = {name for name, bounds in ranges(model).items() if bounds != before[name]}
    adds = ["add output", "add#1 output", "add#2 output"]
    assert moved & {*adds, "add#3 output"} == {*(adds[index] for index in kept), "add#3 output"}


def test_a_training_only_branch_trains_and_is_not_shipped():
    def forward(m, x):
        hidden = m.a(x).relu()
        return m.out(hidden) + m.aux(hidden) if m.training else m.out(hidden)

    model = qat.prepare(Wired(forward, **linears("a", "out", "aux")), example_inputs=X)
    before = model.aux.weight.clone()
    step(model, X)
    assert not torch.equal(before, model.aux.weight)
    assert sites(model)["aux:linear"].note == "runs in training only"
    assert exported(model, X)[0].ops["int8"]["QGemm"] == 2


def test_a_lazy_module_and_a_cache_that_fills_on_the_first_call():
    def forward(m, x):
        if m.table is None:
            m.table = torch.ones(4) * 0.5 + 1
        return m.out(m.lazy(x) * m.table)

    exported(calibrated(Wired(forward, table=None, lazy=nn.LazyLinear(4), **linears("out")), X), X)
