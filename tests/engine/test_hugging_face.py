"""The Hugging Face Trainer, `save_pretrained` and PEFT."""

import copy
import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from nets import Net, calibrated, images, ranges, relative_error, step
from transformer_nets import gpt2, llama, tokens

import qat
from qat.engine.simulation.simulation import simulation_of

X = tokens()
pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|fan_in_fan_out|save_embedding)")


def with_lora(model, targets=("q_proj", "down_proj"), **options):
    config = peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def plain():
    torch.manual_seed(0)
    return gpt2()


def adapted():
    torch.manual_seed(0)
    return with_lora(llama(), task_type="CAUSAL_LM", lora_dropout=0.1)


def prepared(model):
    return qat.calibrate(qat.prepare(model, None, X), [X])


def logits(model):
    return model.eval()(**X).logits.detach()


def train(model, folder, **options):
    data = [{"input_ids": ids, "labels": ids} for ids in tokens(16, seed=1)["input_ids"]]
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    arguments = hf.TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **settings)
    hf.Trainer(model, arguments, train_dataset=data).train(**options)
    return model


@pytest.mark.parametrize("build", [plain, adapted])
def test_the_trainer_saves_and_resumes_the_quantization(build):
    start = ranges(model := prepared(build()))
    whole = train(model, "whole")
    assert ranges(whole) != start
    uncalibrated = qat.prepare(build(), None, X)
    resumed = train(uncalibrated, "resumed", resume_from_checkpoint="whole/checkpoint-2")
    restored = qat.restore(build(), "whole/checkpoint-4")
    for other in (resumed, restored):
        assert ranges(other) == ranges(whole)
        assert torch.equal(logits(other), logits(whole))
    with pytest.raises(qat.QatError, match="such as checkpoint-4"):
        qat.restore(build(), "whole")


def test_save_pretrained_keeps_the_quantization_in_shards_and_still_opens_in_float():
    model = prepared(plain())
    model.save_pretrained("saved", max_shard_size="20KB")
    assert len(list(Path("saved").glob("*.safetensors"))) > 2
    assert torch.equal(logits(qat.restore(gpt2(), "saved")), logits(model))
    assert torch.equal(logits(hf.AutoModelForCausalLM.from_pretrained("saved")), logits(plain()))


def test_a_folder_of_another_model_is_refused():
    prepared(plain()).save_pretrained("whole")
    prepared(adapted()).save_pretrained("adapters")
    plain().save_pretrained("float")
    cases = [(gpt2(n_embd=16), "whole", "another model"), (gpt2(n_layer=3), "whole", "another model")]
    cases += [(llama(), "adapters", "PeftModel.from_pretrained"), (gpt2(), "float", "no quantized model")]
    for model, folder, message in cases:
        with pytest.raises(qat.QatError, match=message):
            qat.restore(model, folder)


@pytest.mark.parametrize(
    ("build", "targets"), [(llama, ("q_proj", "down_proj", "embed_tokens")), (gpt2, ("c_attn",)), (Net, ("conv",))]
)
def test_adapters_run_as_peft_merges_them(build, targets):
    x = {"x": images()} if build is Net else {**X, "use_cache": False}
    if build is Net:
        targets = [
            name for name, each in Net().named_modules() if isinstance(each, torch.nn.Conv2d) and each.groups == 1
        ]
    model = with_lora(build(), targets).eval()
    merged = copy.deepcopy(model).merge_and_unload()
    outputs = [qat.calibrate(qat.prepare(each, None, x), [x])(**x) for each in (model, merged)]
    assert relative_error(*(each if build is Net else each.logits for each in outputs)) < 1e-4
    assert not [site for site in simulation_of(model).plan.sites if site.layer and "lora" in site.module]


def test_adapters_train_and_ship_inside_the_int8_weights():
    model = prepared(adapted()).train()
    model(**X, labels=X["input_ids"]).loss.backward()
    assert all((p.grad is not None and p.grad.any()) == ("lora" in name) for name, p in model.named_parameters())
    qat.export(model, "model.onnx", {**X, "use_cache": False})
    assert b"lora" not in Path("model.onnx").read_bytes()
    assert relative_error(qat.load("model.onnx")(**X, use_cache=False).logits, logits(model)) < 0.02


def test_an_adapter_that_cannot_be_merged_is_refused():
    with pytest.raises(qat.QatError, match="DoRA"):
        prepared(with_lora(llama(), use_dora=True))


@pytest.mark.parametrize("build", [plain, adapted])
def test_unprepare_leaves_the_float_model(build):
    model, never = qat.unprepare(prepared(build())), build()
    assert torch.equal(logits(model), logits(never))
    assert model.state_dict().keys() == never.state_dict().keys()
    assert [vars(each).keys() for each in model.modules()] == [vars(each).keys() for each in never.modules()]
    with pytest.raises(qat.QatError, match="not prepared"):
        qat.unprepare(model)


def test_an_unprepared_model_trains_and_pickles_without_this_package():
    model = calibrated(Net(), images(), mapping=qat.QConfig.static(weight_bits=4, observer="learned")).train()
    step(model, images())
    assert b"qat" not in pickle.dumps(qat.unprepare(model))
    assert step(model, images()).isfinite()


def test_only_the_active_adapters_own_quantization_is_loaded():
    other = qat.calibrate(qat.prepare(adapted(), None, X), [tokens(seed=3)])
    other.save_pretrained("other")
    before = ranges(model := prepared(adapted()))
    model.load_adapter("other", "spare")
    assert ranges(model) == before != ranges(other)
    with pytest.raises(qat.QatError, match="unprepare first"):
        other.merge_and_unload()
    next(p for p in qat.unprepare(other).parameters() if p.requires_grad).data += 1
    other.save_pretrained("other")
    with pytest.raises(qat.QatError, match="from other adapters"):
        qat.restore(adapted(), "other")
