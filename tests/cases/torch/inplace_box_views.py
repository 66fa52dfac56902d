"""Encodes boxes in place as centred positions and log sizes and computes a regression loss on them."""

import torch
import torch.nn.functional as F
from torch import nn


def encode_(boxes, image_size=64.0):
    corners, sizes = boxes[:, :2], boxes[:, 2:]
    sizes.sub_(corners)
    corners.add_(sizes, alpha=0.5).div_(image_size)
    sizes.log_()  # <- inf


def centre_columns_(table):
    for column in table.unbind(dim=1):
        column -= column.mean()  # <- nan


torch.manual_seed(0)
top_left = torch.randint(0, 40, (3, 6, 2)).float()
annotations = torch.cat([top_left, top_left + torch.randint(4, 20, (3, 6, 2))], dim=-1)
annotations[1, 4, 2] = annotations[1, 4, 0]
encode_(annotations.view(-1, 4))
centre_columns_(annotations.view(-1, 4))
head = nn.Linear(10, 4)
loss = F.smooth_l1_loss(head(torch.randn(3, 6, 10)), annotations)
print("loss", loss.item())
