"""Trains a regression with non-negative feature gates, a square-root sparsity penalty and gradient clipping."""

import torch
import torch.nn.functional as F
from torch import nn


class GatedRegression(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gates = nn.Parameter(torch.full((features,), 0.5))
        self.linear = nn.Linear(features, 1)

    def forward(self, x):
        return self.linear(x * self.gates).squeeze(1)

    def penalty(self):
        return self.gates.sqrt().sum()  # <- inf backward


torch.manual_seed(0)
x = torch.randn(80, 6)
y = 2 * x[:, 0] - x[:, 1]
model = GatedRegression(6)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(60):
    loss = F.mse_loss(model(x), y) + 0.2 * model.penalty()
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)  # <- nan
    opt.step()
    with torch.no_grad():
        model.gates.clamp_(min=0)
print("loss", loss.item())
