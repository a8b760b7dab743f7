"""Weights that are published in fp8 or mxfp4, as the wider tensors that they stand for, read a slice at a time."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpcddp.errors import UsageError
from hpcddp.storage.safetensors import StoredWeight, read_slice, stored_weights

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALES = ("_scale_inv", "_scale")  # either multiplies the stored values, whatever its name suggests
_OF_INPUTS = ("activation_scale", "input_scale", "input_scale_ub", ".k_scale", ".v_scale")  # only servers use these
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_BLOCK = 32
_ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class WidenedWeight(StoredWeight):
    """A tensor that is computed from two in the files. Its `key` need not be one of theirs."""

    codes: StoredWeight
    scales: StoredWeight

    def read(self, ranges: list[range], values: Tensor) -> None:
        count = max(1, _ELEMENTS_AT_ONCE // values[0].numel())
        for start in range(0, len(values), count):
            values[start : start + count] = self._widened([ranges[0][start : start + count], *ranges[1:]])

    def _widened(self, ranges: list[range]) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class _Fp8(WidenedWeight):
    """Each scale belongs to a block of the tensor, which may be all of it, a row, or a tile."""

    block: tuple[int, ...]

    def _widened(self, ranges: list[range]) -> Tensor:
        scales = _as_factors(read_slice(self.scales))
        scales = scales.reshape([-(-size // length) for size, length in zip(self.shape, self.block)])
        for dim, (indices, length) in enumerate(zip(ranges, self.block)):
            if scales.shape[dim] > 1:
                scales = scales.index_select(dim, torch.arange(indices.start, indices.stop) // length)
        return read_slice(self.codes, tuple(map(_as_slice, ranges)), torch.float32).mul_(scales)


@dataclass(frozen=True)
class _Mxfp4(WidenedWeight):
    """Experts' matrices, stored transposed. A byte holds two values, and 32 of them share a power of two."""

    def _widened(self, ranges: list[range]) -> Tensor:
        experts, inputs, outputs = ranges
        first = inputs.start // _FP4_BLOCK
        where = _as_slice(experts), _as_slice(outputs), slice(first, -(-inputs.stop // _FP4_BLOCK))
        codes = read_slice(self.codes, where)
        table = torch.tensor([sign * value for sign in (1, -1) for value in _FP4_VALUES])
        values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        values *= _as_factors(read_slice(self.scales, where)).unsqueeze(-1)
        return values.flatten(-2).narrow(-1, inputs.start - first * _FP4_BLOCK, len(inputs)).transpose(1, 2)


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _as_factors(scales: Tensor) -> Tensor:
    """A scale that is a byte holds an exponent."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def quantization_in(folder: Path) -> dict[str, Any]:
    """What the folder's config.json says of how its weights are quantized. It is empty if they are not."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return dict(config.get("quantization_config") or config["text_config"]["quantization_config"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # a file of tensors needs no config.json
        return {}


def can_widen(quantization: dict[str, Any]) -> bool:
    """Whether the weights are in fp8 or mxfp4, in a form that `plain_weights` knows."""
    method = quantization.get("quant_method")
    if method == "compressed-tensors":
        return quantization.get("format") == "float-quantized" and not quantization.get("transform_config")
    return method in ("fp8", "fbgemm_fp8", "mxfp4")


def plain_weights(files: list[Path]) -> dict[str, StoredWeight]:
    """The tensors in a model's files, by key. In fp8 or mxfp4, they are those that it has without quantization."""
    stored, quantization = stored_weights(files), quantization_in(files[0].parent)
    if not can_widen(quantization):
        return stored
    found = {key: each for key, each in stored.items() if not key.endswith(_OF_INPUTS)}
    groups = [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]
    tile = quantization.get("weight_block_size") or next((each.get("block_structure") for each in groups), None)
    for key, codes in stored.items():
        place = codes.model, codes.revision, codes.file
        scales = next((found[key + suffix] for suffix in _SCALES if key + suffix in found), None)
        if codes.dtype in _FP8 and scales is not None:
            block = _block_of(codes, scales, tile or ())
            found[key] = _Fp8(*place, key, codes.shape, torch.float32, codes.path, codes, found.pop(scales.key), block)
        elif key.endswith("_blocks") and (scales := found.get(f"{key.removesuffix('_blocks')}_scales")):
            if codes.dtype != torch.uint8 or len(scales.shape) != 3 or codes.shape != (*scales.shape, _FP4_BLOCK // 2):
                raise _misfit(codes, scales)
            (experts, outputs, blocks), name = scales.shape, key.removesuffix("_blocks")
            shape = experts, blocks * _FP4_BLOCK, outputs
            found[name] = _Mxfp4(*place, name, shape, torch.bfloat16, codes.path, found.pop(key), found.pop(scales.key))
        elif scales is not None and not codes.dtype.is_floating_point:
            raise _misfit(codes, scales)
        elif codes.dtype in _FP8 and not key.endswith(_SCALES):
            raise UsageError(f"{key} in {codes.path} is in fp8 and has no scale; download the model again.")
    return found


def _block_of(codes: StoredWeight, scales: StoredWeight, tile: Any) -> tuple[int, ...]:
    """The shape of what one scale covers. The last tile of a dimension may be cut short."""
    counts = (*scales.shape, *(1,) * (len(codes.shape) - len(scales.shape)))
    block = (*(1,) * (len(codes.shape) - len(tile)), *tile)
    if tile and counts == tuple(-(-size // length) for size, length in zip(codes.shape, block)):
        return block
    if len(counts) != len(codes.shape) or any(size % count for size, count in zip(codes.shape, counts)):
        raise _misfit(codes, scales)
    return tuple(size // count for size, count in zip(codes.shape, counts))


def _misfit(codes: StoredWeight, scales: StoredWeight) -> UsageError:
    return UsageError(
        f"{codes.key} in {codes.path} is {codes.dtype} of shape {codes.shape} with scales of shape {scales.shape}, "
        "which is no form of fp8 or mxfp4 that hpcddp can widen; use the model's bfloat16 weights."
    )
