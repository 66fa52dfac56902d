"""Lays out points with LBFGS to match graph distances, skipping unreachable pairs and cleaning gradients in a hook."""

import torch


def shortest_paths(count, edges):
    paths = torch.full((count, count), float("inf"))  # <- harmless
    paths.fill_diagonal_(0)
    for a, b in edges:
        paths[a, b] = paths[b, a] = 1
    for via in range(count):
        paths = torch.minimum(paths, paths[:, via, None] + paths[None, via])
    return paths


def distances(points):
    squared = (points[:, None] - points[None]).pow(2).sum(-1)
    if squared.requires_grad:  # the root has no derivative on the diagonal
        squared.register_hook(lambda grad: torch.nan_to_num(grad, nan=0.0, posinf=0.0, neginf=0.0))
    return squared.sqrt()  # <- harmless


torch.manual_seed(0)
ring = [(i, (i + 1) % 7) for i in range(7)]
chain = [(7, 8), (8, 9), (9, 10)]
paths = shortest_paths(11, ring + chain)
weights = paths.pow(-2)  # <- harmless
weights.fill_diagonal_(0)
targets = torch.where(paths.isfinite(), paths, 0.0)
points = torch.randn(11, 2, requires_grad=True)
opt = torch.optim.LBFGS([points], max_iter=6, line_search_fn="strong_wolfe")


def closure():
    opt.zero_grad()
    stress = (weights * (distances(points) - targets) ** 2).sum() / 2
    stress.backward()
    return stress


for sweep in range(4):
    print(f"sweep {sweep} stress {opt.step(closure).item():.4f}")
with torch.no_grad():
    print(f"mean edge length {distances(points)[paths == 1].mean().item():.3f}")
