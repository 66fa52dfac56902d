"""A float16 feed-forward block, given one outlying activation."""

import sys
from collections import OrderedDict

import torch
from torch import nn

import nandebug

torch.manual_seed(0)
mlp = nn.Sequential(OrderedDict(wi=nn.Linear(4, 8), act=nn.ReLU(), wo=nn.Linear(8, 4)))
block = nn.Sequential(OrderedDict(mlp=mlp, norm=nn.LayerNorm(4))).half().requires_grad_(False)
block.mlp.wo.weight *= 200
hidden = torch.randn(3, 4).half()
hidden[1, 2] = 9000

with nandebug.record() as graph:
    output = block(hidden)

graph.save(sys.argv[1])
