"""Fine-tunes a small causal model on truncated prompt and answer pairs and reports the mean loss."""

import torch
import torch.nn.functional as F
from torch import nn

MAX_LEN = 12


class TinyLM(nn.Module):
    def __init__(self, vocab=40, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        future = torch.full((len(tokens), len(tokens)), float("-inf")).triu(1)  # <- harmless
        weights = (q @ k.T / 4.0 + future).softmax(dim=-1)
        return self.head(x + weights @ v)


def make_example(prompt_len, answer_len=4):
    tokens = torch.randint(0, 40, (prompt_len + answer_len,))
    labels = tokens.clone()
    labels[:prompt_len] = -100
    return tokens[:MAX_LEN], labels[:MAX_LEN]


torch.manual_seed(0)
model = TinyLM()
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
history = []
for prompt_len in [4, 7, 5, 9, 6, 14, 3, 8]:
    tokens, labels = make_example(prompt_len)
    logits = model(tokens[:-1])
    loss = F.cross_entropy(logits, labels[1:])  # <- nan
    opt.zero_grad()
    loss.backward()
    opt.step()
    history.append(loss.detach())
print("mean loss", torch.stack(history).mean().item())
