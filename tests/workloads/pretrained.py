"""Serves a few shapes of a pretrained model with Inductor: pretrained.py NAME [--eager].

It downloads the model, and prints what `restart.py` does.
"""

import json
import sys
import time

import torch
import transformers
from torch._dynamo.utils import counters

TEXTS = [(4, 16), (4, 24), (8, 24), (3, 40)]


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(100, (batch, length)), "attention_mask": mask}


def with_decoder(batch, length):
    return tokens(batch, length) | {"decoder_input_ids": torch.randint(100, (batch, length // 2))}


def images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", tokens),
    "gpt2": ("distilbert/distilgpt2", tokens),
    "t5": ("google-t5/t5-small", with_decoder),
    "dinov2": ("facebook/dinov2-small", images),
    "resnet": ("microsoft/resnet-50", images),
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
name, inputs = MODELS[sys.argv[1]]
model = transformers.AutoModel.from_pretrained(name).eval()
torch.manual_seed(0)
start = time.perf_counter()
model = model if "--eager" in sys.argv else torch.compile(model)
with torch.no_grad():
    outputs = (model(**inputs(*shape)).last_hidden_state for shape in TEXTS)
    checksum = sum(output.abs().mean().item() for output in outputs)
seconds = round(time.perf_counter() - start, 2)
traced = counters["stats"]["unique_graphs"]
print(json.dumps({"traced": traced, "seconds": seconds, "checksum": round(checksum, 3)}))
