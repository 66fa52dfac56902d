"""Trains a sales forecaster with EMA weights, refreshes its BatchNorm statistics on a new shop and evaluates it."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn


def growth_table(sales):
    yesterday = sales.shift(1)  # <- harmless
    growth = sales / yesterday - 1  # <- inf
    return torch.tensor(growth.dropna().to_numpy(), dtype=torch.float32)


torch.manual_seed(0)
rng = np.random.default_rng(0)
products = ["bread", "milk", "eggs", "tea"]
old_shop = pd.DataFrame(rng.poisson(40, (130, 4)).astype(float), columns=products)
new_shop = pd.DataFrame(rng.poisson(25, (65, 4)).astype(float), columns=products)
new_shop.loc[40, "eggs"] = 0  # sold out that day

growth = growth_table(old_shop)
x, y = growth[:-1], growth[1:]
model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(6):
    for inputs, targets in zip(x[:96].split(32), y[:96].split(32)):
        loss = F.smooth_l1_loss(model(inputs), targets)
        opt.zero_grad()
        loss.backward()
        opt.step()
        ema.update_parameters(model)
print(f"training loss {loss.item():.4f}")

update_bn(growth_table(new_shop).split(16), ema)  # <- nan
ema.eval()
with torch.no_grad():
    print(f"held-out error {F.l1_loss(ema(x[96:]), y[96:]).item():.4f}")
