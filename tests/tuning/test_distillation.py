"""Teacher and student differ only by quantization, and the loss suits the output."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nets import Lit, Net, calibrated, images, loader, same_state, snapshot, step, trainer
from torch import nn
from transformer_nets import gpt2

import qat


def noisy():
    model = nn.Sequential(nn.Dropout(0.3), nn.InstanceNorm2d(3, track_running_stats=True), Net(), nn.Dropout(0.5))
    step(model, images(64) * 3)
    return model


@pytest.mark.parametrize("frozen", [False, True])
def test_the_teacher_drops_the_same_units_and_normalizes_alike(frozen):
    model = qat.set_phase(calibrated(noisy(), images(64)).train(), freeze_bn=frozen, observe=True)
    for _ in range(20):
        step(model, images(32), torch.optim.SGD(model.parameters(), 0.0))
    teacher, x = qat.Teacher(model), images(32)
    before, (first, second) = snapshot(teacher.model), (model(x), model(x))
    state = torch.get_rng_state()
    assert max(teacher.loss(first, x), teacher.loss(second, x), teacher.loss(second + 0, x)) < 0.01
    assert F.mse_loss(first, second) > 0.3 * first.var()
    assert torch.equal(state, torch.get_rng_state())
    counts = {key: value for key, value in before.items() if "num_batches" in key}
    assert same_state(before, snapshot(teacher.model) | counts)


def test_so_does_the_callbacks():
    module = Lit()
    module.net = noisy()
    torch.optim.swa_utils.update_bn([images(64, seed=1)], module.net)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.0)
    fitting = trainer(qat.QuantizationAwareTraining(distill=1), max_epochs=4)
    fitting.fit(module, loader(64, batch_size=32))
    assert fitting.callback_metrics["qat/distillation"] < 0.01


def divergence(got, expected):
    return F.kl_div(got.log_softmax(-1), expected.softmax(-1), reduction="batchmean")


def test_a_language_model_in_train_mode_gets_the_divergence_of_its_real_tokens():
    plain, ids = gpt2().train(), torch.randint(3, 50, (4, 12))
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids).index_fill(1, torch.tensor([ids.shape[1] - 1]), 0),
    }
    plain.config.use_cache = False
    model = qat.calibrate(
        qat.prepare(copy.deepcopy(plain), qat.QConfig.static(weight_bits=3), inputs), [inputs]
    ).train()
    teacher = qat.Teacher(model)
    torch.manual_seed(1)
    output = model(**inputs)
    torch.manual_seed(1)
    expected = divergence(*(each.logits[:, :-1].flatten(0, 1) for each in (output, plain(**inputs))))
    assert teacher.loss(output, **inputs).item() == pytest.approx(expected.item(), rel=1e-2)


@pytest.mark.parametrize(
    ("classes", "logits", "is_kl"), [(4, None, True), (None, True, True), (4, False, False), (9, None, False)]
)
def test_a_bare_tensor_is_class_scores_if_the_model_or_the_caller_says_so(classes, logits, is_kl):
    plain, x = Net().eval(), images()
    plain.num_classes, plain.head.weight.data = classes, 30 * plain.head.weight.data
    model = calibrated(copy.deepcopy(plain), x, mapping=qat.QConfig.static(weight_bits=3))
    got, expected = model(x), plain(x)
    wanted = is_kl * divergence(got, expected) + F.mse_loss(got, expected) / expected.var(correction=0)
    assert qat.Teacher(model, logits).loss(got, x).item() == pytest.approx(wanted.item(), rel=1e-2)
