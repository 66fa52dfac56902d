"""Computes the next-token loss of a one-layer causal attention model on a left-padded batch."""

import torch
import torch.nn.functional as F
from torch import nn

PAD = 0


class Decoder(nn.Module):
    def __init__(self, vocab=30, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        length = tokens.shape[1]
        visible = torch.ones(length, length, dtype=torch.bool).tril() & (tokens != PAD)[:, None, :]
        scores = q @ k.transpose(1, 2) / q.shape[-1] ** 0.5
        scores = scores.masked_fill(~visible, float("-inf"))  # <- inf
        weights = scores.softmax(dim=-1)  # <- nan
        return self.head(x + weights @ v)


def collate(lengths):
    width = max(lengths)
    return torch.stack([F.pad(torch.randint(1, 30, (n,)), (width - n, 0), value=PAD) for n in lengths])


torch.manual_seed(0)
model = Decoder()
batch = collate([9, 9, 6, 9])
logits = model(batch[:, :-1])
loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), ignore_index=PAD)
print("loss", loss.item())
