"""AWS's flash attention kernels, which come with Neuron's compiler: one pair for trn1, and one for later chips.

Each is a forward and a backward kernel with layouts of their own, which an autograd function joins here.
"""

from typing import Any

import torch
from torch import Tensor

from hpcddp.backends.attention import (
    AttentionCall,
    AttentionKernel,
    Scoring,
    Tables,
    hidden_keys,
    repeat_heads,
    why_not_flash,
)

_BLOCKED = -3e4  # a bias after which a score's exponential is 0, and under which nothing overflows


class _NkiKernel(AttentionKernel):
    multiple = 512

    def why_unsuited(self, call: AttentionCall, dtype: torch.dtype) -> str | None:
        return why_not_flash(call, dtype, 128)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, table: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The output as [rows, heads, tokens, size], and the logarithms of the softmax's sums."""
        raise NotImplementedError

    def backward(self, operands: list[Tensor], sums: Tensor, table: Tensor, scale: float) -> Any:
        """From query, key, value, output and its gradient to the gradients of the first three, all with tokens last."""
        raise NotImplementedError


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, table: Tensor, scale: float, kernel: Any) -> Any:
        output, sums = kernel.forward(query, key, value, table, scale)
        ctx.save_for_backward(query, key, value, output, sums, table)
        ctx.scale, ctx.kernel = scale, kernel
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        query, key, value, output, sums, table = ctx.saved_tensors
        operands = [each.mT.contiguous() for each in (query, key, value, output, gradient)]
        of_query, of_key, of_value = ctx.kernel.backward(operands, sums, table, ctx.scale)
        return of_query.mT, of_key.mT, of_value.mT, None, None, None


class NkiFlash(_NkiKernel):
    """`flash_fwd` and `flash_attn_bwd`, under torch-xla on trn1.

    That chip cannot select a range of keys, so records are kept apart by a bias of a row's length squared. All layers
    and heads share it, and all rows would, so each row has a call of its own.
    """

    name = "nki_flash"

    def load(self) -> None:
        from neuronxcc.nki.kernels import flash_attn_bwd, flash_fwd
        from neuronxcc.nki.kernels.attention import FlashConfig

        self._forward, self._backward, self._config = flash_fwd, flash_attn_bwd, FlashConfig

    def unfolded(self, tables: Tables) -> Tables:
        return (hidden_keys(tables[0]).unsqueeze(1).bfloat16() * _BLOCKED,)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tables: Tables, scoring: Scoring) -> Tensor:
        key, value = (repeat_heads(each, query.shape[1]) for each in (key, value))  # as backward needs them
        rows = zip(*(each.chunk(len(query)) for each in (query, key, value, tables[0])))
        return torch.cat([_Attention.apply(*row, scoring.scale, self) for row in rows]).transpose(1, 2)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, table: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        tile = next(size for size in (2048, 1024, 512) if query.shape[2] % size == 0)
        output, sums = self._forward[1, query.shape[1]](
            *(each.mT.contiguous() for each in (query, key, value)),
            None,  # the seed of dropout
            logit_bias=table.to(query.dtype),
            config=self._config(seq_tile_size=tile, should_transpose_v=True),
            **_flash_settings(scale),
        )
        return output, sums

    def backward(self, operands: list[Tensor], sums: Tensor, table: Tensor, scale: float) -> Any:
        heads, bias = operands[0].shape[1], table.to(operands[0].dtype)
        return self._backward[1, heads](*operands, sums, None, logit_bias_ref=bias, **_flash_settings(scale))


def _flash_settings(scale: float) -> dict[str, Any]:
    return {"use_causal_mask": True, "mixed_precision": True, "dropout_p": 0.0, "softmax_scale": scale}


class NkiBounded(_NkiKernel):
    """The NKI library's `attention_cte` and `attention_bwd`, on the native stack. They take each token's range of keys.

    A range ends with the row, since the causal rule cuts it short, and a window only moves its start.
    """

    name = "nki_cte"

    def load(self) -> None:
        from nkilib.core.attention.attention_bwd import attention_bwd
        from nkilib.core.attention.attention_cte import attention_cte
        from torch_neuronx.nki_hop import wrap_nki
        from torch_neuronx.utils import get_logical_neuron_cores

        self._forward, self._backward = wrap_nki(attention_cte), wrap_nki(attention_bwd)
        self._grid = (int(get_logical_neuron_cores()),)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tables: Tables, scoring: Scoring) -> Tensor:
        # Where the forward kernel selects a range of keys, it takes no other scale than 1.
        output: Tensor = _Attention.apply(query * scoring.scale, key, value, tables[0], 1.0, self)
        return output.transpose(1, 2)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, table: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        rows, heads, tokens, _ = query.shape
        least = table[:, None, :, None].expand(-1, heads, -1, -1).flatten(0, 1).contiguous()
        output, negated_largest, inverse_sums = self._forward[self._grid](
            query.flatten(0, 1).contiguous(),
            key.flatten(0, 1).contiguous(),
            value.flatten(0, 1).contiguous(),
            scale=scale,
            causal_mask=True,
            tp_q=True,
            tp_k=True,
            cache_softmax=True,
            bound_min=least,
            bound_max=torch.full_like(least, tokens),
        )
        sums = -(negated_largest + inverse_sums.log())
        return output.unflatten(0, (rows, heads)), sums.unflatten(0, (rows, heads))

    def backward(self, operands: list[Tensor], sums: Tensor, table: Tensor, scale: float) -> Any:
        least = table.float()
        return self._backward[self._grid](
            *operands,
            sums,
            bound_min=least,
            bound_max=torch.full_like(least, least.shape[1]),
            use_causal_mask=True,
            mixed_precision=True,
            softmax_scale=scale,
        )
