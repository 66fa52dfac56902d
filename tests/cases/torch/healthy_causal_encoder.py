"""Trains a causally masked transformer layer to continue counting sequences."""

import torch
import torch.nn.functional as F
from torch import nn


class Counter(nn.Module):
    def __init__(self, vocab=16, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])  # <- harmless
        return self.head(self.layer(self.embed(tokens), src_mask=mask))


torch.manual_seed(0)
model = Counter()
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(10):
    tokens = (torch.randint(0, 16, (8, 1)) + torch.arange(9)) % 16
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
