"""Trains a linear detector with a focal loss of exponent one half and reports the parameter norm."""

import torch
import torch.nn.functional as F
from torch import nn


def focal_loss(logits, targets, gamma=0.5):
    probs = torch.sigmoid(logits)  # <- nan backward
    miss = torch.where(targets > 0.5, 1 - probs, probs)
    focus = miss.pow(gamma)  # <- inf backward
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (focus * entropy).mean()


def make_data(count=64):
    targets = (torch.rand(count) > 0.5).float()
    features = torch.randn(count, 4)
    features[:, 0] += 3 * targets - 1.5
    features[targets.argmax(), 0] = 25.0
    return features, targets


torch.manual_seed(0)
features, targets = make_data()
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(40):
    loss = focal_loss(model(features).squeeze(1), targets)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("parameter norm", nn.utils.parameters_to_vector(model.parameters()).norm().item())
