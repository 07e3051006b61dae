"""Generation with a KV cache, against transformers' own loop on the simulation."""

import json
import shutil
from pathlib import Path

import numpy
import onnx
import onnxruntime
import pytest
import torch
import transformers as hf
from nets import Net, calibrated, images, relative_error
from transformer_nets import gpt2, llama, mistral, t5, tokens, whisper

import qat

GREEDY = {"max_new_tokens": 9, "min_new_tokens": 9, "do_sample": False}
FEATURES = torch.randn(4, 8, 20, generator=torch.Generator().manual_seed(0))


def sample(model):
    if not model.config.is_encoder_decoder:
        return tokens()
    source = {"input_features": FEATURES} if model.main_input_name == "input_features" else tokens()
    return {**source, "decoder_input_ids": tokens(length=6, seed=1)["input_ids"]}


def padded_prompts(model):
    if model.main_input_name == "input_features":
        return {"input_features": FEATURES[1:]}
    prompts = tokens(3, 7, seed=2)
    prompts["attention_mask"][0, slice(4, None) if model.config.is_encoder_decoder else slice(3)] = 0
    return prompts


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each model is exported once."""
    done = {}

    def export(build):
        if build not in done:
            torch.manual_seed(0)
            # As training sets it. The plan then has never seen a cache.
            model = build().eval()
            model.config.use_cache = False
            qat.calibrate(qat.prepare(model, None, sample(model)), [sample(model)])
            path = tmp_path_factory.mktemp("generation") / "model.onnx"
            done[build] = model, path, qat.export(model, path, sample(model), generate=True, runtimes="onnxruntime")
        return done[build]

    return export


@pytest.mark.slow
@pytest.mark.parametrize("build", [gpt2, llama, mistral, t5, whisper])
def test_a_padded_batch_follows_the_simulation(build, exports):
    model, path, report = exports(build)
    loaded, prompts = qat.load(path), padded_prompts(model)
    for search in ({}, {"num_beams": 2}):
        expected = model.generate(**prompts, **GREEDY, **search, use_cache=True)
        assert torch.equal(loaded.generate(**prompts, **GREEDY, **search), expected)
    assert torch.equal(loaded.generate(**prompts, **GREEDY, **search, use_cache=False), expected)
    assert len(expected.unique()) > 3
    ruled_out = {**GREEDY, "suppress_tokens": [*expected[:, -1].tolist(), 10**6]}
    others = model.generate(**prompts, **ruled_out, use_cache=True)
    assert torch.equal(loaded.generate(**prompts, **ruled_out), others) and not torch.equal(others, expected)
    assert report.generation == {"tokens": 16, "same_as_simulated": 16}
    call = {**sample(model), "labels": sample(model).get("decoder_input_ids", tokens()["input_ids"])}
    call.pop("decoder_input_ids", None)
    got, simulated = loaded(**call), model(**call)
    assert relative_error(got.logits, simulated.logits) < 0.02
    assert float(got.loss) == pytest.approx(float(simulated.loss.detach()), rel=0.01)


@pytest.mark.slow
def test_a_bare_runtime_generates_by_optimums_conventions(exports):
    model, path, report = exports(llama)
    session, prompts = onnxruntime.InferenceSession(path), padded_prompts(model)
    config = json.loads(path.with_name("config.json").read_text())
    text, mask = (x.numpy() for x in prompts.values())
    empty = numpy.zeros((3, config["num_key_value_heads"], 0, config["head_dim"]), numpy.float32)
    past, new = {f"past_key_values.0.{kind}": empty for kind in ("key", "value")}, text
    for _ in range(5):
        positions = ((mask.cumsum(1) - 1) * mask)[:, -new.shape[1] :]
        feeds = {"input_ids": new, "attention_mask": mask, "position_ids": positions, **past}
        logits, *present = session.run(["logits", "present.0.key", "present.0.value"], feeds)
        past, new = dict(zip(past, present, strict=True)), logits[:, -1:].argmax(-1)
        text, mask = numpy.hstack((text, new)), numpy.hstack((mask, numpy.ones_like(new)))
    assert text.tolist() == model.generate(**prompts, max_new_tokens=5, eos_token_id=None).tolist()
    assert {"SimplifiedLayerNormalization": 3}.items() <= report.ops["float"].items()
    assert report.ops["float"].get("Expand", 0) < 2, "the cache is not copied for each head"
    assert session.get_inputs()[1].shape == ["batch_size", "past_sequence_length + sequence_length"]


@pytest.mark.slow
def test_an_encoder_lies_beside_its_decoder_and_no_other_will_do(exports):
    (_, path, report), other = exports(t5), exports(whisper)[1]
    assert report.files == ["config.json", "encoder_model.onnx", "generation_config.json", "model.onnx"]
    assert report.size_bytes["int8"] == sum(each.stat().st_size for each in path.parent.glob("*.onnx"))
    assert list(qat.load(path).decoder.shapes)[:3] == [
        *("input_ids", "encoder_attention_mask", "past_key_values.0.decoder.key")
    ]
    shutil.copy(path, "model.onnx")
    with pytest.raises(qat.QatError, match=r"no file at encoder_model\.onnx"):
        qat.load("model.onnx")
    shutil.copy(other.with_name("encoder_model.onnx"), ".")
    with pytest.raises(qat.QatError, match="another export"):
        qat.load("model.onnx")


@pytest.mark.slow
def test_torch_keeps_to_one_thread_while_a_file_generates(exports):
    loaded, seen, before = qat.load(exports(gpt2)[1]), set(), torch.get_num_threads()
    noting = hf.LogitsProcessorList([lambda ids, scores: seen.add(torch.get_num_threads()) or scores])
    torch.set_num_threads(3)
    try:
        loaded.generate(**tokens(), **GREEDY, logits_processor=noting)
        assert (seen, torch.get_num_threads()) == ({1}, 3)
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_what_a_file_cannot_do_is_refused(exports):
    loaded = qat.load(exports(gpt2)[1])
    refused = {"output_attentions": True, "cache_implementation": "static", "token_type_ids": tokens()["input_ids"]}
    for name, value in refused.items():
        with pytest.raises(qat.QatError, match=r"has no |default cache"):
            loaded.generate(**tokens(), max_new_tokens=2, **{name: value})
    with pytest.raises(qat.QatError, match="failed on this input"):
        loaded(**tokens(length=41))


@pytest.mark.slow
def test_a_file_cannot_choose_code_to_run(exports):
    def with_config(**changes):
        file = onnx.load(exports(gpt2)[1])
        stored = json.loads(file.metadata_props[0].value)
        stored["generation"]["config"] |= changes
        file.metadata_props[0].value = json.dumps(stored)
        onnx.save(file, "changed.onnx")
        return qat.load("changed.onnx")

    loaded = with_config(attn_implementation="someone/kernel", auto_map={"AutoModel": "theirs.Model"})
    assert "someone" not in loaded.config._attn_implementation
    assert not hasattr(loaded.config, "auto_map")
    with pytest.raises(qat.QatError, match="has no 'pipeline'"):
        with_config(architectures=["pipeline"])


@pytest.mark.slow
def test_files_that_are_not_ours_are_kept(exports):
    model = exports(t5)[0]
    Path("encoder_model.onnx").write_text("theirs")
    with pytest.raises(qat.QatError, match="no encoder of an earlier export"):
        qat.export(model, "model.onnx", sample(model), generate=True)
    Path("config.json").write_text("{}")
    report = qat.export(exports(llama)[0], "model.onnx", tokens(), generate=True)
    assert Path("config.json").read_text() == "{}"
    assert any("config.json of its own" in note for note in report.notes)


def test_a_prepared_model_generates_by_paths_that_its_example_did_not_take():
    """Without padding the loop passes no mask, and Bloom then builds its position bias with other ops."""
    model = hf.BloomForCausalLM(hf.BloomConfig(vocab_size=61, hidden_size=32, n_layer=1, n_head=2)).eval()
    expected = model.generate(**tokens(), **GREEDY)
    qat.set_phase(qat.prepare(model, None, {**tokens(), "use_cache": False}), fake_quant=False)
    assert torch.equal(model.generate(**tokens(), **GREEDY), expected)


def test_models_and_formats_that_cannot_generate_are_refused():
    mamba = hf.MambaForCausalLM(hf.MambaConfig(vocab_size=61, hidden_size=16, num_hidden_layers=1))
    cases = [(calibrated(Net(), images()), images(), "model.onnx", "holds none")]
    cases += [(calibrated(Net(), images()), images(), "model.pt2", "writes ONNX")]
    cases += [(calibrated(mamba, tokens()["input_ids"]), tokens(), "model.onnx", "keys and values")]
    for model, example, path, message in cases:
        with pytest.raises(qat.QatError, match=message):
            qat.export(model, path, example, generate=True)
