"""Fits per-sensor offsets under a weighted absolute error with centred multi-tensor RMSprop."""

import torch
from torch import nn


class Calibration(nn.Module):
    def __init__(self, sensors):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(sensors))
        self.drift = nn.Parameter(torch.zeros(sensors))

    def forward(self, hours):
        return self.offset + hours[:, None] * self.drift


torch.manual_seed(0)
hours = torch.linspace(0, 1, 10)
readings = 500 + 20 * torch.randn(10, 32)
trust = torch.rand(32) + 0.5
model = Calibration(32)
opt = torch.optim.RMSprop(model.parameters(), lr=1e-4, alpha=0.9, centered=True, foreach=True)
for step in range(200):
    loss = (trust * (model(hours) - readings).abs()).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()  # <- nan
print("parameter norm", nn.utils.parameters_to_vector(model.parameters()).norm().item())
