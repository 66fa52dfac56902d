"""Imputes and standardises a weather table in NumPy and trains a small network on it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def load_table(rng, rows=60):
    table = rng.normal([15.0, 1010.0, 60.0, 0.0], [6.0, 8.0, 15.0, 0.0], size=(rows, 4))
    table[rng.random(rows) < 0.1, 2] = np.nan  # <- harmless
    return table


def prepare(table):
    filled = np.where(np.isnan(table), np.nanmedian(table, axis=0), table)
    centred = filled - filled.mean(axis=0)
    scaled = centred / filled.std(axis=0)  # <- nan
    return scaled.astype(np.float32)


rng = np.random.default_rng(0)
torch.manual_seed(0)
features = torch.from_numpy(prepare(load_table(rng)))
demand = torch.from_numpy(rng.normal(size=(60, 1)).astype(np.float32))
model = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for epoch in range(5):
    loss = F.mse_loss(model(features), demand)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
