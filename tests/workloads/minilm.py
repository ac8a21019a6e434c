"""Pretrained MiniLM embedding batches of sentences. It downloads the model, about 90 MB."""

import torch
from counting import backend, report
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

NAME = "sentence-transformers/all-MiniLM-L6-v2"

logging.set_verbosity_error()
logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = torch.compile(AutoModel.from_pretrained(NAME).eval(), backend=backend)
total = 0.0
with torch.no_grad():
    for batch, words in [(4, 10), (4, 18), (8, 18), (3, 30)]:
        sentences = ["shapes vary " * (words // 2 - row % 2) for row in range(batch)]
        output = model(**tokenizer(sentences, padding=True, return_tensors="pt"))
        total += output.last_hidden_state.abs().mean().item()
report(total)
