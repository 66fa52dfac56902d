"""Finds the cost of the best path through a left-to-right hidden Markov model in log space."""

import torch


def left_to_right(states):
    moves = 0.7 * torch.eye(states) + 0.3 * torch.eye(states).roll(1, dims=1).triu()
    return moves / moves.sum(dim=1, keepdim=True)


def best_path_cost(start, moves, emission_scores):
    log_moves = moves.log()  # <- harmless
    best = start.log() + emission_scores[0]  # <- harmless
    for scores in emission_scores[1:]:
        best = (best[:, None] + log_moves).max(dim=0).values + scores
    return -best.max()


torch.manual_seed(0)
means = torch.arange(4.0)
signal = means.repeat_interleave(5) + 0.3 * torch.randn(20)
emission_scores = torch.distributions.Normal(means, 0.3).log_prob(signal[:, None])
cost = best_path_cost(torch.tensor([1.0, 0.0, 0.0, 0.0]), left_to_right(4), emission_scores)
print("loss", cost.item())
