"""A guarded logarithm whose forward pass is finite and whose gradient is not."""

import sys

import torch

import nandebug

rainfall = torch.tensor([3.5, 0.0, 12.0, 0.8])
gain = torch.ones(4, requires_grad=True)

with nandebug.record() as graph:
    scaled = rainfall * gain
    compressed = torch.where(scaled > 0, scaled.log(), -5.0)
    loss = compressed.square().mean()
    loss.backward()

graph.save(sys.argv[1])
