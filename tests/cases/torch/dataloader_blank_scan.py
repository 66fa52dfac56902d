"""Trains a small classifier for one epoch on min-max scaled scans served by a DataLoader."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Scans(Dataset):
    def __init__(self, count=48):
        self.pixels = torch.randint(0, 4096, (count, 1, 8, 8))
        self.pixels[29] = 0
        self.labels = torch.randint(0, 3, (count,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.pixels[index].float()
        low, high = image.min(), image.max()
        image = (image - low) / (high - low)  # <- nan
        return image * 2 - 1, self.labels[index]


def class_weights(labels, classes):
    counts = torch.bincount(labels, minlength=classes).float()
    inverse = counts.sum() / counts  # <- harmless
    return torch.where(counts > 0, inverse, 0.0)


torch.manual_seed(0)
data = Scans()
weights = class_weights(data.labels, classes=4)
model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(144, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for images, labels in DataLoader(data, batch_size=8):
    loss = F.cross_entropy(model(images), labels, weight=weights)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
