"""The planner quantizes nothing wrongly, and says what it leaves in float."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from nets import Wired, calibrated, exported, images, int8_share, relative_error, sites, step
from torch import nn
from torch.jit._script import script  # Public before torch 2.16.
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import from_dlpack, to_dlpack

import qat
from qat.engine.simulation.simulation import simulation_of


def statuses(model):
    return {name: site.status for name, site in sites(model).items()}


def trained_norm(norm):
    for tensor, low in ((norm.weight, -2), (norm.bias, -1), (norm.running_mean, -1), (norm.running_var, 0.1)):
        nn.init.uniform_(tensor, low, 2)
    return norm


@script
def scripted_swish(x):
    return x * torch.sigmoid(x)


def test_layers_after_a_scripted_helper_are_quantized():
    model = Wired(
        lambda m, x: m.c(m.b(scripted_swish(m.a(x))).relu()), a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 2)
    )
    report, _ = exported(calibrated(model, images()), images())
    assert report.ops["int8"]["QGemm"] == 3


def out_of_all_sight(x):
    """As a kernel of the model's own reads a tensor's memory."""
    return from_dlpack(to_dlpack(x)).clone()


@pytest.mark.parametrize("helper", [scripted_swish, out_of_all_sight])
@pytest.mark.parametrize("is_fresh", [False, True])
def test_batch_norm_is_not_folded_under_a_reader_that_tracing_cannot_see(helper, is_fresh):
    def forward(m, x):
        x = m.conv(m.first_norm(m.first(x)))
        side = helper(x)
        x = m.norm(x)
        return m.head((x + side).flatten(1))

    parts = {"first": nn.Conv2d(3, 4, 1), "conv": nn.Conv2d(4, 4, 1), "head": nn.Linear(256, 4)}
    model = Wired(forward, norm=nn.BatchNorm2d(4), first_norm=nn.BatchNorm2d(4), **parts).eval()
    if is_fresh:
        qat.prepare(model, None, images())
    trained_norm(model.norm)
    expected = qat.set_phase(model, fake_quant=False)(images()) if is_fresh else model(images())
    qat.set_phase(calibrated(model, images()), fake_quant=True) if not is_fresh else qat.calibrate(model, [images()])
    assert relative_error(qat.set_phase(model, fake_quant=True)(images()), expected) < 0.05
    assert (statuses(model)["first_norm:batch_norm"], statuses(model)["norm:batch_norm"]) == ("fused", "float")


@pytest.mark.parametrize("start", [0.0, 1e-6])
@pytest.mark.parametrize("calibrates", [False, True])
def test_a_layer_that_starts_at_zero_learns_at_4_bits_as_at_8(start, calibrates):
    x = torch.randn(256, 16)
    y = x @ torch.randn(16, 8)

    def final_loss(bits):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8))
        nn.init.normal_(model[2].weight, std=start)
        qat.prepare(model, qat.QConfig.static(weight_bits=bits), x)
        qat.calibrate(model, [x]) if calibrates else None
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for _ in range(150):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            optimizer.step()
        return float(loss.detach() / y.var())

    assert final_loss(4) < final_loss(8) + 0.03 < 0.06


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


MEL = torch.rand(12, 33, generator=torch.Generator().manual_seed(0)).sub(0.8).relu()
FILTERS = {
    "linear": lambda m, power: F.linear(power, m.mel),
    "matmul": lambda m, power: power @ m.mel.T,
    "from the left": lambda m, power: (m.mel @ power.mT).mT,
    "einsum": lambda m, power: torch.einsum("btf,mf->btm", power, m.mel),
    "convolution": lambda m, power: F.conv1d(power.mT, m.mel[..., None]).mT,
}


@pytest.mark.parametrize("kept_as", ["buffer", "attribute", "frozen parameter"])
@pytest.mark.parametrize("spelling", FILTERS)
def test_a_fixed_filter_stays_float(spelling, kept_as):
    model = Wired(lambda m, power: m.head(torch.log(FILTERS[spelling](m, power) + 1e-6)), head=nn.Linear(12, 4))
    if kept_as == "buffer":
        model.register_buffer("mel", MEL)
    else:
        model.mel = MEL if kept_as == "attribute" else frozen(MEL)
    power = torch.randn(8, 20, 33).mul(4).exp() * torch.logspace(-4, 2, 20)[:, None]
    expected = model(power)
    assert relative_error(calibrated(model, power)(power), expected) < 0.03
    assert [site.note for site in sites(model).values()].count("a fixed filter") == 1


def test_a_frozen_front_end_stays_float_and_a_frozen_backbone_does_not():
    def forward(m, x):
        real, imaginary = m.stft(x).chunk(2, 1)
        return m.head(m.backbone(torch.log10((real**2 + imaginary**2).clamp(min=1e-10))).relu().mean(2))

    parts = {"stft": nn.Conv1d(1, 16, 16, 4, bias=False), "backbone": nn.Conv1d(8, 8, 3, bias=False)}
    model = Wired(forward, head=nn.Linear(8, 2), **parts).requires_grad_(False)
    planned = statuses(qat.prepare(model, None, torch.randn(2, 1, 99)))
    assert (planned["stft:conv1d"], planned["backbone:conv1d"]) == ("float", "int8")
    asked = qat.QConfigMapping().set_module_name("stft", qat.QConfig.static())
    assert statuses(qat.prepare(model, asked, torch.randn(2, 1, 99)))["stft:conv1d"] == "int8"


@pytest.mark.parametrize(
    "singular", [lambda y: y.abs().log(), lambda y: 1 / y, lambda y: torch.ones(1) / y, lambda y: y.square().rsqrt()]
)
def test_no_quantizer_turns_finite_outputs_into_infinities(singular):
    def forward(m, x):
        y = m.conv(x)
        return m.side(y).mean(), m.head(singular(y).tanh().flatten(1)), singular(y)

    model = Wired(forward, conv=nn.Conv2d(3, 4, 1), side=nn.Conv2d(4, 4, 1), head=nn.Linear(256, 2))
    assert all(output.isfinite().all() for output in calibrated(model, images())(images()))


@pytest.mark.parametrize("feeds_a_layer", [False, True])
def test_peaks_are_found_in_values_that_were_not_rounded(feeds_a_layer):
    def forward(m, x):
        heat = m.head(m.stem(x).relu()).sigmoid()
        peaks = heat * (F.max_pool2d(heat, 3, 1, 1) == heat)
        return (peaks, m.refine(peaks)) if feeds_a_layer else (peaks,)

    parts = {
        "stem": nn.Conv2d(3, 16, 3, padding=1),
        "head": nn.Conv2d(16, 1, 3, padding=1),
        "refine": nn.Conv2d(1, 1, 1),
    }
    model, x = Wired(forward, **parts), F.interpolate(images(), size=64, mode="bicubic")
    expected = int(model(x)[0].count_nonzero())
    qat.export(calibrated(model, x), "model.onnx", x, runtimes="onnxruntime", max_error=None)
    assert (sites(model)["head:conv2d"].output, sites(model)["relu"].status) == (None, "fused")
    assert int(qat.load("model.onnx")(x)[0].count_nonzero()) == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("as_module", [False, True])
def test_two_branches_that_run_the_same_op_have_their_own_ranges(as_module):
    def forward(m, x, is_large):
        pool = m.pool if as_module else lambda y: F.avg_pool2d(y, 2)
        large, small = m.large(x), m.small(x)
        if is_large:
            return m.after_large(pool(large).flatten(1))
        return m.after_small(pool(small).flatten(1))

    parts = {name: nn.Conv2d(3, 4, 1, bias=False) for name in ("large", "small")}
    parts |= {name: nn.Linear(64, 4, bias=False) for name in ("after_large", "after_small")}
    model = Wired(forward, pool=nn.AvgPool2d(2), **parts)
    model.large.weight.data *= 1000
    examples = [(images(), True), (images(), False)]
    expected = [model(*example) for example in examples]
    qat.calibrate(qat.prepare(model, None, examples), examples).eval()
    for example, output in zip(examples, expected, strict=True):
        assert relative_error(model(*example), output) < 0.03


@pytest.mark.parametrize("gain", [1, 1000])
def test_a_shared_module_runs_alone_only_if_its_calls_are_alike(gain):
    encoder = nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 4, bias=False))
    model = Wired(lambda m, a, b: m.encoder(a) + m.encoder(b), encoder=encoder)
    a, b = gain * torch.randn(64, 8), torch.randn(64, 8)
    expected = encoder(b)
    calibrated(model, a, b)
    if gain == 1:
        assert relative_error(encoder(b), expected) < 0.05
    else:
        with pytest.raises(qat.QatError, match="calls 'encoder' from 2 places"):
            encoder(b)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_convolution_stays_int8_in_front_of_an_assignment(inplace):
    def forward(m, x):
        y = F.relu(m.conv(x), inplace=inplace)
        y[:, :8] = y[:, 8:].flip(2)
        return m.head(m.next(y).mean((2, 3)))

    model = Wired(forward, conv=nn.Conv2d(3, 16, 3), next=nn.Conv2d(16, 16, 1), head=nn.Linear(16, 2))
    with torch.no_grad():
        report, _ = exported(calibrated(model, images()), images())
    assert report.ops["int8"]["QLinearConv"] == 2


#: The weight's shape, and the product of an input of shape (batch, 4, 6, 8) with it.
PRODUCTS = {
    "plain": ((16, 8), lambda x, w: torch.einsum("bhti,oi->bhto", x, w)),
    "weight first": ((8, 16), lambda x, w: torch.einsum("io,...i->...o", w, x)),
    "into heads": ((8, 2, 5), lambda x, w: torch.einsum("bgti,ihd->bhgtd", x, w)),
    "out of heads": ((4, 8, 12), lambda x, w: torch.einsum("bhtd,hdo->bto", [x, w])),
    "over tokens": ((9, 6), lambda x, w: torch.einsum("bhtd,st", x, w)),
    "experts": ((4, 8, 16), lambda x, w: torch.einsum("beti,eio->beto", x, w)),
    "all experts": ((3, 8, 16), lambda x, w: torch.einsum("bhti,eio->bhteo", x, w)),
    "matmul": ((4, 8, 16), lambda x, w: x @ w),
    "matmul, broadcast": ((3, 8, 16), lambda x, w: x[:, :1] @ w),
    "matmul from the left": ((4, 5, 6), lambda x, w: w @ x),
    "bmm": ((4, 16, 8), lambda x, w: torch.bmm(x.transpose(0, 1).flatten(1, 2), w.mT)),
    "baddbmm": ((4, 8, 16), lambda x, w: torch.baddbmm(w[:, :1], x.transpose(0, 1).flatten(1, 2), w)),
    "tensordot": ((6, 8, 16), lambda x, w: torch.tensordot(x, w, dims=2)),
    "expert by expert": ((4, 16, 8), lambda x, w: torch.stack([F.linear(x[:, e], w[e]) for e in range(4)], 1)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_weight_is_int8_over_whichever_axes_it_multiplies(name):
    shape, product = PRODUCTS[name]
    # Rows of very different size show a scale on the wrong axis.
    weight = nn.Parameter(torch.randn(shape) * torch.logspace(-0.5, 0.5, shape[-1]))
    model, x = Wired(lambda m, x: product(x, m.weights), weights=weight), torch.randn(5, 4, 6, 8)
    expected = model(x)
    assert 1e-3 < relative_error(calibrated(model, x)(x), expected) < 0.03
    assert relative_error(qat.set_phase(copy.deepcopy(model), fake_quant=False)(x), expected) < 1e-6
    step(model.train(), x, torch.optim.SGD(model.parameters(), 1e-4))
    report, run = exported(model, x)
    assert report.float_share == {"weights": 0, "arithmetic": 0}
    assert not any("MatMul" in op or "Gemm" in op or "Einsum" in op for op in report.ops["float"])
    assert relative_error(run(x[:2]), model(x[:2])) < 1e-3


@pytest.mark.parametrize(
    "qconfig", [qat.QConfig.static(weight_bits=4), qat.QConfig.dynamic(), qat.QConfig.weight_only()]
)
@pytest.mark.parametrize(
    ("file", "runtime"), [("model.onnx", "openvino"), ("model.onnx", None), ("model.pt2", "torch")]
)
def test_a_stack_of_experts_ships_in_every_scheme(qconfig, file, runtime):
    def forward(m, x):
        hidden = torch.einsum("bti,eio->ebto", x, m.up).relu()
        return (
            torch.einsum("ebto,eoi->ebti", hidden, m.down)
            .mul(m.router(x).softmax(-1).permute(2, 0, 1)[..., None])
            .sum(0)
        )

    parts = {"up": nn.Parameter(torch.randn(4, 8, 16)), "down": nn.Parameter(torch.randn(4, 16, 8))}
    model, x = Wired(forward, router=nn.Linear(8, 4), **parts), torch.randn(6, 5, 8)
    report = qat.export(calibrated(model, x, mapping=qconfig), file, x, runtimes=runtime or "onnxruntime")
    assert report.float_share["weights"] < 0.01
    assert relative_error(qat.load(file, runtime)(x[:2, :3]), model(x[:2, :3])) < 0.02


@pytest.mark.slow
def test_berts_position_table_is_int8():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model, ids = transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes)), torch.randint(99, (4, 9))
    report = qat.export(calibrated(model, ids), "model.onnx", ids, runtimes="onnxruntime")
    assert statuses(model)["embeddings.position_embeddings:embedding"] == "weight_only"
    assert int8_share() == 1
    assert report.float_share["weights"] < 0.02
    longer = torch.randint(99, (2, 30))
    assert relative_error(qat.load("model.onnx")(longer)[0], model(longer)[0]) < 0.02


def test_the_share_in_float_counts_weights_and_multiplications():
    model = nn.Sequential(*(nn.Linear(8, n, bias=False) for n in (8, 8, 8)), nn.Linear(8, 24, bias=False))
    qat.mark_opaque(model[1])
    mapping = qat.QConfigMapping().set_module_name("0", None).set_module_name("2", qat.QConfig.weight_only())
    share = simulation_of(qat.prepare(model, mapping, torch.randn(3, 8))).plan.float_share
    assert (share.weights, share.arithmetic) == pytest.approx((2 / 6, 3 / 6), abs=1e-5)
    assert qat.describe(model).endswith("(33.3% of the weights, 50.0% of the arithmetic)")


def test_frozen_batch_norms_fold_and_the_whole_network_runs_in_int8():
    model = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d, num_classes=10)
    for module in model.modules():
        if isinstance(module, torchvision.ops.FrozenBatchNorm2d):
            trained_norm(module)
    x = torch.randn(4, 3, 32, 32)
    expected = model(x)
    assert relative_error(calibrated(model, x)(x), expected) < 0.1
    report = qat.export(model, "model.onnx", x, runtimes="onnxruntime")
    assert (report.ops["int8"]["QLinearConv"], report.ops["int8"]["QLinearAdd"], report.ops["float"]) == (20, 8, {})


AFFINES = {
    "inline": lambda m, y: y * m.gain.view(1, -1, 1, 1) + m.shift[:, None, None],
    "constant first": lambda m, y: m.shift[:, None, None] + m.gain.exp()[:, None, None] * y,
    "normalising": lambda m, y: (
        (y - m.mean[:, None, None]) / (m.mean.abs() + 0.1).sqrt()[:, None, None] * m.gain[:, None, None]
    ),
    "in place": lambda m, y: y.mul_(m.mean[:, None, None]).add_(m.shift[:, None, None]),
}
NOT_AFFINE = {
    "along the width": lambda m, y: y * m.gain,
    "reversed": lambda m, y: y * m.gain.flip(0)[:, None, None],
    "a schedule": lambda m, y: y * (m.gain * m.strength)[:, None, None],
}


@pytest.mark.parametrize("name", [*AFFINES, *NOT_AFFINE])
def test_a_constant_scale_and_shift_folds_and_follows_its_tensors(name):
    def build():
        torch.manual_seed(0)
        constants = {"gain": nn.Parameter(torch.randn(8)), "shift": nn.Parameter(torch.randn(8)), "strength": 1.0}
        layers = {"conv": nn.Conv2d(3, 8, 1), "head": nn.Linear(512, 4)}
        model = Wired(
            lambda m, x: m.head({**AFFINES, **NOT_AFFINE}[name](m, m.conv(x)).relu().flatten(1)), **constants, **layers
        )
        model.register_buffer("mean", torch.randn(8))
        return model

    model, plain = qat.prepare(build(), None, images()), build()
    assert (sites(model)["conv:conv2d"].layer.fold is not None) == (name in AFFINES)
    for each in (model, plain):
        each.gain.data *= -1.5
        each.strength = 2.0
    qat.calibrate(model, [images()])
    for each in (model, plain):
        each(images()).square().mean().backward()
    assert relative_error(model(images()), plain(images())) < 0.05
    for tensor in ("gain", "shift"):
        if getattr(plain, tensor).grad is not None:
            assert relative_error(getattr(model, tensor).grad, getattr(plain, tensor).grad) < 0.1
    restored = qat.restore(build(), model.state_dict()).eval()
    restored.strength = 2.0
    exported(restored, images())
    assert torch.equal(restored(images()), model.eval()(images()))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, torchvision.ops.FrozenBatchNorm2d])
def test_a_checkpointed_block_may_start_with_a_folded_norm(kind, reentrant):
    def gradients(run):
        torch.manual_seed(0)
        block = nn.Sequential(trained_norm(kind(4)), nn.ReLU(), nn.Conv2d(4, 4, 1))
        model = Wired(lambda m, x: run(m.block, m.conv(x)), conv=nn.Conv2d(3, 4, 1), block=block)
        qat.set_phase(calibrated(model, images()).train(), freeze_bn=True)(images()).square().mean().backward()
        assert sites(model)["conv:conv2d"].layer.fold is not None
        return [parameter.grad for parameter in model.parameters()]

    recomputed = gradients(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, gradients(lambda block, x: block(x)))


@pytest.mark.parametrize("start", ["buffer", "parameter"])
def test_a_constant_that_an_activation_is_written_into_is_no_constant(start):
    def forward(m, x):
        memory = m.start.repeat(len(x), 1)
        memory[:, :8].copy_(m.stem(x))
        return m.head(memory)

    model, x = Wired(forward, stem=nn.Linear(8, 8), head=nn.Linear(12, 2)), torch.randn(16, 8)
    if start == "buffer":
        model.register_buffer("start", torch.randn(1, 12))
    else:
        model.start = nn.Parameter(torch.randn(1, 12))
    assert exported(calibrated(model, x), x)[0].ops["int8"]["QGemm"] == 2
