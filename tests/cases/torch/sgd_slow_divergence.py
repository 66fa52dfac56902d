"""Fits house prices to unscaled floor areas with plain gradient descent and reports the parameter norm."""

import torch
import torch.nn.functional as F
from torch import nn


def train(model, area, price, steps=260):
    opt = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(steps):
        predicted = model(area)  # <- inf backward
        loss = F.mse_loss(predicted, price)
        opt.zero_grad()
        loss.backward()
        opt.step()  # <- nan
    return model


torch.manual_seed(0)
area = 40 + 140 * torch.rand(50, 1)
price = 3.0 * area + 20 + 5 * torch.randn(50, 1)
model = train(nn.Linear(1, 1), area, price)
print("parameter norm", nn.utils.parameters_to_vector(model.parameters()).double().norm().item())
