"""Pretrain a byte-level transformer on text shards that are read as a stream.

mpirun -n 2 python -m hpcddp --workload examples/streamed_pretraining.py:Pretraining --shards 'docs/*.md' \
    --optimizer adamw --lr 0.003 --epochs 1
"""

import glob
from dataclasses import dataclass

import torch
from torch import nn


class Windows:
    """Consecutive windows of some files. Without its two state methods, a resume would read up to its position."""

    def __init__(self, files, context):
        self.files, self.context = files, context
        self.file = self.offset = 0

    def __iter__(self):
        while self.file < len(self.files):
            with open(self.files[self.file], "rb") as shard:
                shard.seek(self.offset)
                while len(window := shard.read(self.context + 1)) > self.context:
                    self.offset = shard.tell()  # before the yield, since the state is taken while it waits there
                    tokens = torch.tensor(list(window))
                    yield tokens[:-1], tokens[1:]
            self.file, self.offset = self.file + 1, 0

    def state_dict(self):
        return {"file": self.file, "offset": self.offset}

    def load_state_dict(self, state):
        self.file, self.offset = state["file"], state["offset"]


class Transformer(nn.Module):
    def __init__(self, context, width):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Parameter(torch.zeros(context, width))
        self.block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        return self.head(self.block(self.tokens(tokens) + self.positions, mask, is_causal=True))


@dataclass
class Pretraining:
    shards: str  # a pattern; the files may move between a run and its resume, and more may follow the last
    context: int = 64
    width: int = 64

    def model(self):
        return Transformer(self.context, self.width)

    def stream(self, index, count):
        return Windows(sorted(glob.glob(self.shards))[index::count], self.context)

    def loss(self, output, target):
        return nn.functional.cross_entropy(output.flatten(0, 1), target.flatten())
