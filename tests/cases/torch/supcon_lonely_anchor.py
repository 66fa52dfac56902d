"""Trains an encoder with a supervised contrastive loss in bfloat16 autocast, accumulating over micro-batches."""

import torch
import torch.nn.functional as F
from torch import nn


def supervised_contrastive(features, labels, temperature=0.1):
    features = F.normalize(features, dim=1)
    itself = torch.eye(len(labels), dtype=torch.bool)
    logits = features @ features.T / temperature
    others = logits.masked_fill(itself, float("-inf"))  # <- harmless
    log_probs = logits - others.logsumexp(dim=1, keepdim=True)
    positives = (labels[:, None] == labels[None]) & ~itself
    per_anchor = (log_probs * positives).sum(1) / positives.sum(1)  # <- nan
    return -per_anchor.mean()


torch.manual_seed(0)
centres = torch.randn(4, 12)
labels = torch.randint(0, 4, (384,))
inputs = centres[labels] + 0.7 * torch.randn(384, 12)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), batch_size=24, shuffle=True)
encoder = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 8))
opt = torch.optim.AdamW(encoder.parameters(), lr=5e-3)
accumulate = 4
for epoch in range(3):
    total = 0.0
    for i, (x, y) in enumerate(loader, start=1):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = supervised_contrastive(encoder(x), y)
        (loss / accumulate).backward()
        total += loss.item()
        if i % accumulate == 0:
            opt.step()
            opt.zero_grad()
    print(f"epoch {epoch} loss {total / len(loader):.3f}")
