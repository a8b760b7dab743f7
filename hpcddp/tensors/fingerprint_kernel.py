"""The fingerprints of many CUDA tensors, and their scan for NaN, in one launch that reads each byte once."""

from collections.abc import Sequence
from typing import no_type_check

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from hpcddp.tensors.fingerprint import EXPONENT_BITS, ROW, factors

_ROWS = 16  # that one program reads


@triton.jit
@no_type_check
def _kernel(
    table, owners, row_factors, column_factors, found, WORD: tl.constexpr, ROW: tl.constexpr, ROWS: tl.constexpr
):
    program = tl.program_id(0)
    owner = tl.load(owners + program)
    words = tl.load(table + 4 * owner).to(tl.pointer_type(WORD))
    count = tl.load(table + 4 * owner + 1)
    first_row = (program - tl.load(table + 4 * owner + 2)) * ROWS
    exponent = tl.load(table + 4 * owner + 3).to(tl.int32)
    left = tl.minimum(count - first_row * ROW, ROWS * ROW).to(tl.int32)
    words += first_row * ROW
    columns = tl.arange(0, ROW)
    sums = tl.zeros([ROW], tl.int64)
    highest = tl.zeros([ROW], tl.int32)
    for row in range(tl.cdiv(left, ROW)):
        at = row * ROW + columns
        values = tl.load(words + at, mask=at < left, other=0).to(tl.int32)
        sums += values.to(tl.int64) * tl.load(row_factors + first_row + row)
        highest = tl.maximum(highest, values & exponent)
    # Integer addition gives the same sum in any order.
    tl.atomic_add(found + 2 * owner, tl.sum(sums * tl.load(column_factors + columns)))
    if (exponent != 0) & (tl.max(highest) == exponent):
        tl.store(found + 2 * owner + 1, 1)


def fused(tensors: Sequence[Tensor], word: torch.dtype) -> Tensor:
    """`fingerprints` of contiguous tensors on one device, whose words have one type."""
    device = tensors[0].device
    entries = [(one.data_ptr(), one.nbytes // word.itemsize, 0, EXPONENT_BITS.get(one.dtype, 0)) for one in tensors]
    table = np.array(entries, np.int64)
    programs = -(-table[:, 1] // (ROW * _ROWS))
    table[:, 2] = programs.cumsum() - programs
    owners = np.repeat(np.arange(len(tensors)), programs)
    sent = torch.from_numpy(np.concatenate([table.ravel(), owners])).to(device)
    found = torch.zeros(len(tensors), 2, dtype=torch.int64, device=device)
    kind = {torch.int8: tl.int8, torch.int16: tl.int16, torch.int32: tl.int32}[word]
    rows, columns = factors(int(programs.max()) * _ROWS, device)
    with torch.cuda.device(device):
        _kernel[(len(owners),)](sent, sent[table.size :], rows, columns, found, kind, ROW, _ROWS, num_warps=8)
    return found
