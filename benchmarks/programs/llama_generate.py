"""transformers' Llama, randomly initialised, generates after a long prompt with its default KV cache."""

import torch
from outcome import print_outcome
from transformers import LlamaConfig, LlamaForCausalLM


def main():
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=4000, **sizes)).to(torch.bfloat16).eval()
    prompts = torch.randint(3, 4000, (8, 512))
    mask = torch.ones_like(prompts)
    yield model.generate(prompts, attention_mask=mask, min_new_tokens=96, max_new_tokens=96, pad_token_id=0)


print_outcome(main)
