"""Samples text from a tiny Llama with large feed-forward weights and scores it with a float16 copy."""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def build_model():
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=32,
        pad_token_id=0,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config).eval()
    mlp = model.model.layers[0].mlp
    with torch.no_grad():
        for projection in (mlp.gate_proj, mlp.up_proj, mlp.down_proj):
            projection.weight.mul_(400.0)
    return model


@torch.no_grad()
def score(model, tokens):
    output = model(input_ids=tokens, labels=tokens)  # <- inf nan
    return output.loss


torch.manual_seed(0)
model = build_model()
prompt = torch.randint(3, 64, (2, 4))
text = model.generate(prompt, do_sample=True, top_k=8, max_new_tokens=5)  # <- harmless
print("loss", score(copy.deepcopy(model).half(), text).item())
