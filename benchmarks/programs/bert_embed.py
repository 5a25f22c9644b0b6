"""transformers' BERT, randomly initialised at the size of MiniLM, embeds batches of texts."""

import torch
from outcome import print_outcome
from transformers import BertConfig, BertModel


def main():
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    model = BertModel(BertConfig(**sizes)).eval()
    with torch.inference_mode():
        for length in (190, 96, 256, 140, 220):
            yield model(torch.randint(30_000, (32, length))).last_hidden_state.mean(1)


print_outcome(main)
