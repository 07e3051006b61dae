"""A quicker way for transformers' loop to rule out tokens."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor
from transformers import LogitsProcessorList, SuppressTokensLogitsProcessor

from qat.support.overriding import overriding


class _Suppress(NamedTuple):
    tokens: Tensor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        known = self.tokens[(self.tokens >= 0) & (self.tokens < scores.shape[-1])]
        return scores.index_fill(-1, known.long(), -float("inf"))


def suppressing_by_index(model: Any) -> AbstractContextManager[None]:
    """transformers searches the vocabulary for `suppress_tokens` at each step. For Whisper, that doubles a step."""
    collect = model._get_logits_processor

    def processors(*args: Any, **kwargs: Any) -> LogitsProcessorList:
        return LogitsProcessorList(
            _Suppress(each.suppress_tokens) if type(each) is SuppressTokensLogitsProcessor else each
            for each in collect(*args, **kwargs)
        )

    return overriding(model, _get_logits_processor=processors)
