"""Trains sparse embeddings with a pairwise ranking loss and reports recall over the users who have test items."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
liked = torch.randn(30, 3) @ torch.randn(3, 40) > 1.0
held_out = liked & (torch.rand(30, 40) < 0.2)
seen = liked & ~held_out
user_ids, item_ids = seen.nonzero(as_tuple=True)

users, items = nn.Embedding(30, 8, sparse=True), nn.Embedding(40, 8, sparse=True)
for table in (users, items):
    nn.init.normal_(table.weight, std=0.1)
opt = torch.optim.SparseAdam([users.weight, items.weight], lr=0.05)
for epoch in range(6):
    for batch in torch.randperm(len(user_ids)).split(64):
        negatives = torch.randint(0, 40, (len(batch),))
        margin = (users(user_ids[batch]) * (items(item_ids[batch]) - items(negatives))).sum(1)
        loss = -F.logsigmoid(margin).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
print(f"ranking loss {loss.item():.4f}")

with torch.inference_mode():
    scores = users.weight @ items.weight.T
    scores[seen] = -torch.inf  # <- harmless
    top = scores.topk(5, dim=1).indices.numpy()

relevant = held_out.numpy()
hits = np.take_along_axis(relevant, top, axis=1).sum(axis=1)
with np.errstate(invalid="ignore"):
    recall = hits / relevant.sum(axis=1)  # <- harmless
print(f"recall@5 {np.nanmean(recall):.3f} over {relevant.any(axis=1).sum()} of {len(recall)} users")
