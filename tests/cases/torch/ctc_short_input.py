"""Computes the validation CTC loss of a strided convolutional speech model."""

import torch
from torch import nn


class Recogniser(nn.Module):
    def __init__(self, symbols=12):
        super().__init__()
        self.first = nn.Conv1d(8, 16, 3, stride=2, padding=1)
        self.second = nn.Conv1d(16, symbols, 3, stride=2, padding=1)

    def forward(self, frames, lengths):
        logits = self.second(self.first(frames).relu())
        return logits.permute(2, 0, 1).log_softmax(-1), (lengths + 3) // 4


@torch.no_grad()
def validate(model, batches):
    criterion = nn.CTCLoss(blank=0)
    total = torch.zeros(())
    for frame_counts, label_counts in batches:
        frames = torch.randn(len(frame_counts), 8, 64)
        labels = torch.randint(1, 12, (len(frame_counts), 8))
        log_probs, lengths = model(frames, torch.tensor(frame_counts))
        loss = criterion(log_probs, labels, lengths, torch.tensor(label_counts))  # <- inf
        total += loss
    return total / len(batches)


torch.manual_seed(0)
batches = [([64, 60, 52], [6, 5, 4]), ([64, 18, 48], [7, 8, 5]), ([56, 64, 40], [5, 6, 3])]
print("validation loss", validate(Recogniser().eval(), batches).item())
