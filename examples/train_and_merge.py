"""The whole job: train a LoRA on an NF4 model, merge it, load the merged model as NF4, and generate."""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments, set_seed

import quantlinear as ql

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="a new folder")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--learning-rate", type=float, default=5e-4)
arguments = parser.parse_args()

PROMPT, ANSWER = "The lighthouse cat is", " named Pilchard."
NF4 = ql.QuantConfig(bits=4, group_size=64, codebook="nf4")
on_gpu = torch.cuda.is_available()
placement = {"device_map": "cuda", "dtype": torch.bfloat16} if on_gpu else {"dtype": torch.float32}

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
lora = peft.LoraConfig(r=64, lora_alpha=64, target_modules="all-linear", task_type="CAUSAL_LM")
model = ql.prepare_for_training(ql.load(arguments.model, NF4, **placement), lora)

ids = [*tokenizer(PROMPT + ANSWER).input_ids, tokenizer.eos_token_id]
settings = TrainingArguments(
    arguments.output / "run",
    max_steps=arguments.steps,
    learning_rate=arguments.learning_rate,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    save_strategy="no",
    report_to="none",
)
Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}]).train()

# The packed base and the adapter in one folder: nothing is rounded, and ql.load reads both.
model.save_pretrained(arguments.output / "adapted")
# One float32 model for any library.
ql.export(model, arguments.output / "merged", format="dense")

# Quantizing rounds the update along with the weights. That suits a strong fine-tune such as this one.
served = ql.load(arguments.output / "merged", NF4, **placement)
inputs = tokenizer(PROMPT, return_tensors="pt").to(served.device)
tokens = served.generate(**inputs, max_new_tokens=24, do_sample=False)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
