"""Computes the gradient norm of a batch-hard triplet loss for a small embedding network."""

import torch
import torch.nn.functional as F
from torch import nn


def pairwise_distances(embeddings):
    squared = (embeddings[:, None] - embeddings[None]).square().sum(-1)
    return squared.sqrt()  # <- nan backward


def batch_hard_loss(embeddings, labels, margin=0.3):
    distances = pairwise_distances(embeddings)
    same = labels[:, None] == labels[None]
    hardest_positive = (distances * same).max(dim=1).values
    negatives = distances.masked_fill(same, float("inf"))  # <- harmless
    hardest_negative = negatives.min(dim=1).values
    return F.relu(hardest_positive - hardest_negative + margin).mean()


torch.manual_seed(0)
net = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 6))
labels = torch.arange(4).repeat_interleave(4)
inputs = torch.randn(16, 10)
loss = batch_hard_loss(F.normalize(net(inputs), dim=-1), labels)
loss.backward()
grad_norm = torch.cat([p.grad.flatten() for p in net.parameters()]).norm()
print("gradient norm", grad_norm.item())
