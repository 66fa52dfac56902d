"""Classifies padded shopping baskets with self-attention and max pooling, then serves a batch with an empty one."""

import torch
import torch.nn.functional as F
from torch import nn


class BasketClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 16, padding_idx=0)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.head = nn.Linear(16, 2)

    def forward(self, baskets):
        padding = baskets == 0
        x = self.embed(baskets)
        mixed, _ = self.attention(x, x, x, key_padding_mask=padding, need_weights=False)  # <- harmless
        hidden = (x + mixed).masked_fill(padding[..., None], float("-inf"))  # <- harmless
        pooled = torch.where(padding.all(dim=1, keepdim=True), 0.0, hidden.amax(dim=1))
        return self.head(pooled)


def random_baskets(sizes):
    return nn.utils.rnn.pad_sequence([torch.randint(1, 20, (size,)) for size in sizes], batch_first=True)


torch.manual_seed(0)
baskets = random_baskets(torch.randint(1, 8, (40,)).tolist())
labels = (baskets >= 17).any(dim=1).long()
model = BasketClassifier()
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(12):
    loss = F.cross_entropy(model(baskets), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.4f}")

model.eval()
with torch.inference_mode():
    chances = model(random_baskets([3, 0, 6, 2])).softmax(dim=-1)[:, 1]
print("chances", [round(p, 3) for p in chances.tolist()])
