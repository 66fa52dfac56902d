"""Trains an LSTM to predict the next value of noisy sine waves."""

import torch
import torch.nn.functional as F
from torch import nn


class Forecaster(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.lstm = nn.LSTM(1, width, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, series):
        return self.head(self.lstm(series)[0])


torch.manual_seed(0)
waves = torch.sin(0.4 * torch.arange(16) + 6 * torch.rand(8, 1)) + 0.05 * torch.randn(8, 16)
waves = waves.unsqueeze(-1)
model = Forecaster()
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(12):
    loss = F.mse_loss(model(waves[:, :-1]), waves[:, 1:])
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
print("loss", loss.item())
