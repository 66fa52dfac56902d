"""Trains a regressor in float16 autocast while a gradient scaler backs off from too large a scale."""

import torch
import torch.nn.functional as F
from torch import nn


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = nn.Linear(6, 16), nn.Linear(16, 1)

    def forward(self, x):
        hidden = F.relu(self.hidden(x))  # <- harmless
        return self.output(hidden)  # <- harmless


torch.manual_seed(0)
x = torch.randn(32, 6)
y = 4 * x[:, :1] - 3 * x[:, 1:2]
model = Regressor()
opt = torch.optim.SGD(model.parameters(), lr=0.02)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
for step in range(25):
    with torch.autocast("cpu", dtype=torch.float16):
        predicted = model(x)
    loss = F.mse_loss(predicted.float(), y)  # <- harmless
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
print("loss", loss.item())
