"""Small Hugging Face models with random weights."""

import torch
import transformers as hf

VOCABULARY = 61
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, **_TOKENS}


def gpt2(**options):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 40, "initializer_range": 0.2, **_TOKENS}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes | options))


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_LLAMA | {"num_hidden_layers": 1, "initializer_range": 0.2} | options))


def mistral():
    return hf.MistralForCausalLM(
        hf.MistralConfig(**_LLAMA, num_hidden_layers=1, sliding_window=6, initializer_range=0.2)
    )


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, **_TOKENS))
    model.shared.weight.data *= 0.1  # Or it would only repeat its last token.
    return model


def whisper():
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 40, "init_std": 0.2}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 48}
    config = hf.WhisperConfig(**sizes, decoder_start_token_id=1, begin_suppress_tokens=None, **_TOKENS)
    return hf.WhisperForConditionalGeneration(config)


def tokens(count=4, length=12, seed=0):
    ids = torch.randint(3, VOCABULARY, (count, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def save_tokenizer(folder):
    """Of the words w3 to w60."""
    import tokenizers

    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<s>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    hf.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="</s>", model_input_names=names).save_pretrained(
        folder
    )
