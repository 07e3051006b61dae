"""A loaded file gives the model's answer, or refuses the call."""

import enum
from types import SimpleNamespace

import numpy
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from nets import Wired, relative_error
from torch import nn

import qat

FORMATS = pytest.mark.parametrize(("file", "runtime"), [("model.onnx", "onnxruntime"), ("model.pt2", "torch")])


def shipped(model, *inputs, file="model.onnx", runtime="onnxruntime", **kwargs):
    qat.prepare(model, None, inputs, example_kwargs=kwargs)
    qat.calibrate(model, [qat.support.examples.Example(inputs, kwargs)]).eval()
    report = qat.export(model, file, inputs, example_kwargs=kwargs, runtimes=runtime)
    return report, qat.load(file, runtime)


def around(middle):
    return Wired(lambda m, x, **kw: m.head(middle(m.stem(x), **kw)), stem=nn.Linear(8, 8), head=nn.Linear(8, 4))


def bare(file, x):
    if file.endswith(".pt2"):
        return torch.export.load(file).module()(x)
    session = onnxruntime.InferenceSession(file)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def window(x):
    if x.shape[1] > 512:
        x = x[:, -512:]
    return x.softmax(1) * x.shape[1]


#: What the model does between its layers, the lengths that hold, and those that do not.
BRANCHES = {
    "a window": (window, (1, 5, 512), (513, 700)),
    "more than one": (lambda x: x - x.mean(1, keepdim=True) if x.shape[1] > 1 else x, (2, 40), (1,)),
    "a remainder": (lambda x: x.flip(1) if x.shape[1] % 7 else x, (5, 13, 100), (7, 21, 700)),
    "pieces": (lambda x: torch.cat([each.cumsum(1) for each in x.split(2048, 1)], 1).tanh(), (3, 2048), (2049,)),
    "a slice's size": (lambda x: x[:, -40:].tanh() * (16 / x[:, -40:].shape[1]), (3, 39), ()),
}


@FORMATS
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_a_size_is_enforced_by_load_and_by_the_file(name, file, runtime):
    middle, holding, others = BRANCHES[name]
    model = around(middle)
    report, run = shipped(model, torch.randn(4, 16, 8), file=file, runtime=runtime)
    assert report.inputs == {"input_0": ["batch", "input_0_1", 8]}
    for length in holding:
        x = torch.randn(3, length, 8)
        assert relative_error(run(x), model(x)) < 0.01
        assert length == 1 or relative_error(bare(file, x), model(x)) < 0.01
    for length in others:
        with pytest.raises(qat.QatError, match=f"holds only where .*input_0_1 is {length}"):
            run(torch.randn(3, length, 8))
        with pytest.raises(Exception, match=r"holds only where|[Gg]uard failed|Expected input"):
            bare(file, torch.randn(3, length, 8))
    x = torch.randn(2, 90, 8)
    if not others:  # Either outcome is right, as long as it is no wrong answer.
        try:
            assert relative_error(run(x), model(x)) < 0.01
        except qat.QatError as error:
            assert "holds only where" in str(error)


def test_bare_openvino_refuses_such_a_size_too():
    shipped(around(window), torch.randn(4, 16, 8))
    run = qat.load("model.onnx", "openvino")
    for holding, other in ((512, 513), (5, 600), (512, 513)):
        assert run.run([torch.randn(2, holding, 8)])[0].shape == (2, holding, 4)
        with pytest.raises(RuntimeError, match=r"(?i)shape"):
            run.run([torch.randn(2, other, 8)])


def test_the_report_says_where_a_condition_and_a_fixed_axis_come_from():
    report, _ = shipped(around(window), torch.randn(4, 16, 8))
    (condition,) = report.conditions
    assert condition["condition"] == "input_0_1 <= 512"
    assert "test_inputs.py" in condition["from"]
    assert "if x.shape[1] > 512" in condition["from"]
    assert "module 'stem'" in report.fixed_axes["input_0"]["2"]

    report, run = shipped(around(lambda x: sum(x[:, i] for i in range(x.shape[1]))), torch.randn(4, 6, 8))
    assert "range(x.shape[1])" in report.fixed_axes["input_0"]["1"]
    with pytest.raises(qat.QatError, match=r"has the shape \[4, 7, 8\]"):
        run(torch.randn(4, 7, 8))


def test_a_model_that_takes_one_sample_only_is_exported_for_one():
    model, x = around(lambda x: torch.stack([row.softmax(0) for row in x.unbind(0)])), torch.randn(1, 6, 8)
    report, run = shipped(model, x)
    assert report.inputs["input_0"] == [1, "input_0_1", 8]
    assert relative_error(run(x), model(x)) < 0.01


class Pooling(enum.Enum):
    MEAN, MAX = 1, 2


class WithOptions(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4)

    def forward(self, x, temperature=1.0, pooling=Pooling.MEAN, axes=(1,), options=None):
        y = self.fc(x) / temperature * (options.gain if options else 1)
        return y.mean(axes) if pooling is Pooling.MEAN else y.amax(axes)


@pytest.mark.parametrize(
    ("exported_for", "same", "others"),
    [
        ({"temperature": 4.0}, {"temperature": numpy.float32(4)}, [{}, {"temperature": numpy.float64(2)}]),
        ({"temperature": numpy.float32(4)}, {"temperature": 4}, [{}, {"temperature": numpy.float32(2)}]),
        ({"pooling": Pooling.MAX}, {"pooling": Pooling.MAX}, [{}, {"pooling": Pooling.MEAN}]),
        ({}, {"pooling": Pooling.MEAN, "options": None}, [{"pooling": Pooling.MAX}, {"axes": ()}, {"axes": (1, 2)}]),
        ({"axes": (0, 1)}, {"axes": [0, 1]}, [{"axes": (0,)}]),
        (
            {"options": SimpleNamespace(gain=2)},
            {"options": SimpleNamespace(gain=2)},
            [{"options": SimpleNamespace(gain=3)}],
        ),
    ],
)
def test_other_values_of_fixed_arguments_are_refused(exported_for, same, others):
    model, x = WithOptions(), torch.randn(4, 5, 8)
    _, run = shipped(model, x, **exported_for)
    assert relative_error(run(x, **same), model(x, **exported_for)) < 1e-3
    for other in others:
        with pytest.raises(qat.QatError, match="was exported for"):
            run(x, **other)


class Graph:
    __slots__ = ("features", "weights")

    def __init__(self, features, weights):
        self.features, self.weights = features, weights

    def __call__(self):
        """Some data classes iterate in this way, as PyTorch Geometric's do."""
        return iter((self.features, self.weights))


@FORMATS
def test_tensors_in_plain_objects_are_inputs_and_outputs(file, runtime):
    def forward(m, graph):
        hidden = m.fc(graph.features)
        return SimpleNamespace(scores=hidden * graph.weights, parts=[hidden], count=hidden.shape[0])

    model = Wired(forward, fc=nn.Linear(8, 4))
    _, run = shipped(model, Graph(torch.randn(6, 8), torch.rand(6, 1)), file=file, runtime=runtime)
    other = Graph(torch.randn(9, 8), torch.rand(9, 1))
    got, expected = run(other), model(other)
    assert relative_error(got.scores, expected.scores) < 1e-3
    assert relative_error(got.parts[0], expected.parts[0]) < 1e-3
    assert got.count == 9


@pytest.mark.slow
def test_a_hugging_face_cache_goes_in_and_comes_out():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2)).eval()
    prompt, tokens = torch.randint(99, (2, 7)), torch.randint(99, (3, 2, 2))

    def cache():
        with torch.no_grad():
            return model(prompt).past_key_values

    example = {"input_ids": tokens[0], "past_key_values": cache()}
    _, run = shipped(model, **example)
    assert example["past_key_values"].get_seq_length() == 7
    ours, theirs = cache(), cache()
    for ids in tokens:
        got, expected = run(input_ids=ids, past_key_values=ours), model(input_ids=ids, past_key_values=theirs)
        assert relative_error(got.logits, expected.logits) < 0.02
    assert ours.get_seq_length() == got.past_key_values.layers[1].keys.shape[2] == 13

    with pytest.raises(qat.QatError, match="adds to its argument 'past_key_values'"):
        qat.export(model, "empty.onnx", {"input_ids": prompt, "past_key_values": transformers.DynamicCache()})


@FORMATS
def test_a_cache_that_is_an_argument_is_written_as_the_model_writes_it(file, runtime):
    def forward(m, x, cache, position):
        cache.index_copy_(1, position, m.key(x))
        return m.head(cache.mean(1))

    model = Wired(forward, key=nn.Linear(8, 8), head=nn.Linear(8, 4))
    _, run = shipped(model, torch.randn(9, 1, 8), torch.randn(9, 4, 8), torch.tensor([2]), file=file, runtime=runtime)
    ours, theirs = torch.zeros(3, 4, 8), torch.zeros(3, 4, 8)
    with torch.no_grad():
        for position in torch.arange(4)[:, None]:
            x = torch.randn(3, 1, 8)
            assert relative_error(run(x, ours, position), model(x, theirs, position)) < 0.02
    assert relative_error(ours, theirs) < 1e-3


class Remembering(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.fc = how, nn.Linear(8, 8)
        self.register_buffer("cache", torch.zeros(4, 8))
        self.hidden, self.calls = torch.zeros(8), 0

    def forward(self, x, position):
        y = self.fc(x)
        self.calls += 1
        if self.how == "cache":
            self.cache.index_copy_(0, position, y[:1].detach())
            return y + self.cache.sum(0)
        if self.how == "hidden":
            self.hidden = (self.hidden + y.mean(0)).tanh().detach()
            return y + self.hidden
        if self.how == "calls":
            return y * self.calls
        self.cache.copy_(y.detach().mean(0))  # Scratch memory and statistics are no state.
        self.hidden = self.hidden + y.detach().mean(0)
        return y + self.cache[0]


@pytest.mark.parametrize("how", ["cache", "hidden", "calls"])
def test_state_between_calls_is_refused_by_name(how):
    model, inputs = Remembering(how), (torch.randn(4, 8), torch.tensor([1]))
    qat.prepare(model, None, inputs)
    assert not model.cache.any()
    qat.calibrate(model, [inputs])
    with pytest.raises(qat.QatError, match=f"keeps state between calls in '{how}'"):
        qat.export(model, "model.onnx", inputs)


def test_what_the_model_only_writes_is_no_state():
    model, inputs = Remembering("statistics"), (torch.randn(4, 8), torch.tensor([1]))
    _, run = shipped(model, *inputs)
    assert relative_error(run(*inputs), model(*inputs)) < 1e-3


@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2d(2, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d((3, 2), 2, (1, 0), ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(3, 2, 1, divisor_override=4),
        nn.AvgPool2d(2, ceil_mode=True, divisor_override=3),
    ],
    ids=str,
)
def test_average_pooling_is_right_at_odd_and_even_sizes(pool):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1), nn.ReLU(), pool, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4, False)
    )
    _, run = shipped(model, torch.randn(8, 3, 8, 8))
    for size in ((8, 8), (5, 5), (7, 6)):
        x = torch.randn(16, 3, *size)
        assert relative_error(run(x), model(x)) < 0.01


@pytest.mark.parametrize("include_self", [True, False])
def test_a_scattered_mean_is_right_with_repeated_indices(include_self):
    def forward(m, x, index):
        y = m.fc(x)
        return y.flip(0).scatter_reduce(0, index[:, None].expand_as(y), y, "mean", include_self=include_self)

    model, x = Wired(forward, fc=nn.Linear(8, 4)), torch.randn(6, 8)
    _, run = shipped(model, x, torch.arange(6))
    repeated = torch.tensor([0, 0, 0, 2, 2, 5])
    assert relative_error(run(x, repeated), model(x, repeated)) < 1e-3


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bags_padding_is_left_out_although_the_example_has_none(mode):
    model = nn.Sequential(nn.EmbeddingBag(20, 8, mode=mode, padding_idx=0), nn.Linear(8, 4))
    _, run = shipped(model, torch.randint(1, 20, (32, 3)))
    padded = torch.tensor([[3, 0, 0], [4, 5, 0], [0, 0, 0], [1, 2, 3]])
    assert relative_error(run(padded), model(padded)) < 0.01


def test_a_smoothed_loss_is_smoothed():
    model = Wired(lambda m, x, y: F.cross_entropy(9 * m.fc(x), y, label_smoothing=0.3), fc=nn.Linear(8, 4))
    inputs = torch.randn(6, 8), torch.randint(4, (6,))
    assert relative_error(shipped(model, *inputs)[1](*inputs), model(*inputs)) < 1e-4


@FORMATS
def test_float64_timestamps_keep_their_digits(file, runtime):
    model = Wired(lambda m, times: m.fc((times - times.mean(1, keepdim=True)).float()), fc=nn.Linear(8, 4))
    times = 1.8e9 + torch.randn(32, 8, dtype=torch.float64)
    expected = model(times)
    assert relative_error(shipped(model, times, file=file, runtime=runtime)[1](times), expected) < 0.03

    _, run = shipped(model, torch.randn(32, 8), file=file, runtime=runtime)
    with pytest.raises(qat.QatError, match="float64 example"):
        run(times)


def test_a_float64_model_is_exported_in_fp32():
    model, x = around(torch.relu).double(), torch.randn(8, 8, dtype=torch.float64)
    got = shipped(model, x)[1](x)
    assert got.dtype == torch.float32
    assert relative_error(got, model(x)) < 0.01


def test_a_nan_is_refused_unless_the_model_takes_it_for_a_missing_value():
    x = torch.randn(8, 8)
    gap = x.index_fill(1, torch.tensor([3]), torch.nan)
    with pytest.raises(qat.QatError, match="holds a NaN"):
        shipped(around(torch.relu), x)[1](gap)
    model = Wired(lambda m, x: m.fc(x.nan_to_num()), fc=nn.Linear(8, 4))
    assert relative_error(shipped(model, x)[1](gap), model(gap)) < 1e-3


@FORMATS
def test_a_branch_on_one_of_two_lengths_that_are_equal_in_the_example(file, runtime):
    def forward(m, queries, keys):
        scores = m.fc(queries) @ keys.mT
        if queries.shape[1] > 1:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        return scores.softmax(-1) @ keys

    _, run = shipped(Wired(forward, fc=nn.Linear(8, 8)), *torch.randn(2, 4, 6, 8), file=file, runtime=runtime)
    with pytest.raises(qat.QatError, match="holds only where input_0_1 > 1"):
        run(torch.randn(4, 1, 8), torch.randn(4, 6, 8))


@FORMATS
def test_an_input_of_another_kind_is_refused(file, runtime):
    model = Wired(lambda m, x: m.fc(x / 255 if x.dtype == torch.uint8 else x), fc=nn.Linear(8, 4))
    pixels = torch.randint(255, (9, 8), dtype=torch.uint8)
    with pytest.raises(qat.QatError, match=r"takes input_0 as uint8, not as torch\.float32"):
        shipped(model, pixels, file=file, runtime=runtime)[1](pixels / 255)


@FORMATS
def test_a_batch_that_the_model_regroups(file, runtime):
    x = torch.randn(6, 8)
    report, run = shipped(around(lambda x: x.view(2, 3, 8).cumsum(1)), x, file=file, runtime=runtime)
    if report.inputs["input_0"] == [6, 8]:
        assert "reshapes" in report.fixed_axes["input_0"]["0"] or "view" in report.fixed_axes["input_0"]["0"]
    with pytest.raises(qat.QatError, match="failed on this input"):
        run(x[:4])
    report, run = shipped(around(lambda x: x.view(-1, 3, 8).cumsum(1)), x, file=file, runtime=runtime)
    assert run(torch.randn(9, 8)).shape == (3, 3, 4)
