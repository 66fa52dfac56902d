"""Runs a causal attention layer in float16 over features with one large channel and reports the error."""

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.query_key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.scale = width**-0.5

    def forward(self, x):
        length = x.shape[1]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        qk = self.query_key(x)
        scores = qk @ qk.transpose(1, 2)  # <- inf
        scores = (scores * self.scale).masked_fill(future, float("-inf"))  # <- harmless
        weights = scores.softmax(dim=-1)  # <- nan
        return weights @ self.value(x)


torch.manual_seed(0)
layer = Attention().half().eval()
batches = [torch.randn(2, 10, 32) for _ in range(4)]
batches[2][1, 6, 3] = 700.0
errors = []
with torch.no_grad():
    for x in batches:
        errors.append(F.l1_loss(layer(x.half()).float(), x))
print("mean error", torch.stack(errors).mean().item())
