"""Evaluates a nearest-prototype classifier with a hand-written cross entropy."""

import torch
import torch.nn.functional as F
from torch import nn


class PrototypeClassifier(nn.Module):
    def __init__(self, prototypes):
        super().__init__()
        self.prototypes = nn.Parameter(prototypes)

    def forward(self, x):
        distances = (x[:, None, :] - self.prototypes).square().sum(-1)
        return F.softmax(-distances, dim=-1)


def cross_entropy(probs, labels):
    targets = F.one_hot(labels, probs.shape[-1]).float()
    log_probs = torch.log(probs)  # <- inf
    terms = targets * log_probs  # <- nan
    return -terms.sum(dim=-1).mean()


torch.manual_seed(0)
centres = 2.0 * torch.randn(5, 16)
labels = torch.randint(0, 5, (40,))
points = centres[labels] + 0.5 * torch.randn(40, 16)
model = PrototypeClassifier(centres.clone())
loss = cross_entropy(model(points), labels)
print("loss", loss.item())
