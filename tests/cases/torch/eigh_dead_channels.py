"""Computes the gradient norm of a regression network that whitens its hidden features."""

import torch
import torch.nn.functional as F
from torch import nn


class Whiten(nn.Module):
    def forward(self, x):
        centred = x - x.mean(dim=0)
        covariance = centred.T @ centred / (len(x) - 1) + 1e-3 * torch.eye(x.shape[1])
        values, vectors = torch.linalg.eigh(covariance)  # <- nan backward
        transform = (vectors * values.rsqrt()) @ vectors.T
        return centred @ transform


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(5, 8)
        self.whiten = Whiten()
        self.output = nn.Linear(8, 1)
        self.register_buffer("kept", torch.tensor([1.0, 1, 1, 1, 1, 1, 0, 0]))

    def forward(self, x):
        return self.output(self.whiten(torch.tanh(self.hidden(x)) * self.kept))


torch.manual_seed(0)
model = Regressor()
x = torch.randn(64, 5)
loss = F.mse_loss(model(x), x[:, :1] * x[:, 1:2])
loss.backward()
print("gradient norm", torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item())
