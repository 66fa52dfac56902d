"""Trains a small convolutional network with batch normalisation to tell bright patches from dark ones."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 2)
    )


torch.manual_seed(0)
labels = torch.randint(0, 2, (64,))
images = torch.randn(64, 1, 8, 8) + labels.view(-1, 1, 1, 1)
model = build_model()
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for epoch in range(2):
    for x, y in DataLoader(TensorDataset(images, labels), batch_size=16, shuffle=True):
        loss = F.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
model.eval()
print("loss", F.cross_entropy(model(images), labels).item())
