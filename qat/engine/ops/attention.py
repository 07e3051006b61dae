"""`nn.MultiheadAttention` as separate ops. torch runs it as one function, which would hide its linear layers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


def _joined_mask(attn_mask: Tensor | None, padding: Tensor | None, query: Tensor) -> Tensor | None:
    """Both masks as one that broadcasts over (batch, heads, target, source)."""
    mask, padding = _additive(attn_mask, query), _additive(padding, query)
    if mask is not None and mask.dim() == 3:
        mask = mask.unflatten(0, (-1, query.shape[1]))
    if padding is None:
        return mask
    padding = padding.reshape(-1, 1, 1, padding.shape[-1])
    # Subtraction is not in the op table, so a mask that the example lacked adds no unknown site.
    return padding if mask is None else mask.sub(-padding)


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Takes the arguments of `F.multi_head_attention_forward`. Inputs are (length, [batch,] features)."""
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is only a hint about attn_mask. Pass the causal mask too.")
    batched = query.dim() == 3
    separate = (q_proj_weight, k_proj_weight, v_proj_weight)
    weights = separate if use_separate_proj_weight else in_proj_weight.chunk(3)
    biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)

    def heads(x: Tensor) -> Tensor:
        """(length, [batch,] features) to (batch, heads, length, features per head)."""
        return (x if batched else x.unsqueeze(1)).unflatten(-1, (num_heads, -1)).permute(1, 2, 0, 3)

    q, k, v = (heads(F.linear(x, weights[i], biases[i])) for i, x in enumerate((query, key, value)))  # type: ignore[arg-type]
    mask = _joined_mask(attn_mask, key_padding_mask, q)
    source_length = k.shape[2]
    if bias_k is not None and bias_v is not None:
        k, v = (
            torch.cat((x, bias.reshape(1, num_heads, 1, -1).expand(x.shape[0], -1, -1, -1)), dim=2)
            for x, bias in ((k, bias_k), (v, bias_v))
        )
    k = k if static_k is None else static_k.unflatten(0, (-1, num_heads))
    v = v if static_v is None else static_v.unflatten(0, (-1, num_heads))
    if add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    if mask is not None and (add_zero_attn or bias_k is not None):
        mask = F.pad(mask, (0, k.shape[2] - source_length))

    dropout = dropout_p if training else 0.0
    attention = None
    if need_weights:
        scores = torch.matmul(q / math.sqrt(q.shape[-1]), k.transpose(-2, -1))
        attention = F.dropout(torch.softmax(scores if mask is None else scores.sub(-mask), dim=-1), dropout)
        mixed = torch.matmul(attention, v)
        attention = attention.mean(dim=1) if average_attn_weights else attention
        attention = attention if batched else attention.squeeze(0)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
    output = F.linear(mixed.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return output if batched else output.squeeze(1), attention
