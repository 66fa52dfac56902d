"""Trains a gain that is applied to rainfall totals before they are compressed with a guarded logarithm."""

import torch
import torch.nn.functional as F
from torch import nn


class LogFeatures(nn.Module):
    def __init__(self, stations):
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(stations))

    def forward(self, rainfall):
        scaled = rainfall * self.log_gain.exp()
        compressed = torch.log(scaled)  # <- nan backward
        return torch.where(scaled > 0, compressed, -5.0)


def gradient_norm(model):
    return torch.stack([p.grad.norm() for p in model.parameters()]).norm()


torch.manual_seed(0)
rainfall = (torch.randn(48, 5) + 1.0).clamp(min=0)
river_level = rainfall.sum(dim=1, keepdim=True) * 0.2
model = nn.Sequential(LogFeatures(5), nn.Linear(5, 1))
loss = F.mse_loss(model(rainfall), river_level)
loss.backward()
print("gradient norm", gradient_norm(model).item())
