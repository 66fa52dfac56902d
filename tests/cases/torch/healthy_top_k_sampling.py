"""Samples tokens from a recurrent model with top-k filtering and reports their mean negative log-probability."""

import torch
from torch import nn


class CharModel(nn.Module):
    def __init__(self, vocab=30, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.cell = nn.GRUCell(width, width)
        self.head = nn.Linear(width, vocab)

    def forward(self, token, state):
        state = self.cell(self.embed(token), state)
        return self.head(state), state


def keep_top_k(logits, k):
    cutoff = logits.topk(k, dim=-1).values[:, -1:]
    return logits.masked_fill(logits < cutoff, float("-inf"))  # <- harmless


torch.manual_seed(0)
model = CharModel().eval()
token, state, chosen = torch.zeros(4, dtype=torch.long), None, []
with torch.no_grad():
    for position in range(12):
        logits, state = model(token, state)
        log_probs = keep_top_k(logits / 0.8, k=5).log_softmax(dim=-1)
        picked = torch.multinomial(log_probs.exp(), 1)
        chosen.append(log_probs.gather(1, picked))
        token = picked.squeeze(1)
print("loss", (-torch.cat(chosen).mean()).item())
