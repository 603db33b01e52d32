"""Load a GPTQ model, fuse it, and answer one prompt with each of several LoRA adapters and with none."""

import argparse

from transformers import AutoTokenizer

import quantlinear as ql

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a GPTQ checkpoint: hub name or folder")
parser.add_argument("adapters", nargs="+", help="PEFT adapters for it: hub names or folders")
parser.add_argument("--prompt", default="The capital of France is")
parser.add_argument("--max-new-tokens", type=int, default=32)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = ql.load(arguments.model, fuse=False, device_map="auto")
ql.fuse(model)  # load does this by itself unless told not to
for number, adapter in enumerate(arguments.adapters):
    model = ql.inject_lora(model, adapter, name=f"adapter{number}")


def answer() -> str:
    inputs = tokenizer(arguments.prompt, return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=arguments.max_new_tokens, do_sample=False)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


for name in model.peft_config:
    model.set_adapter(name)
    print(f"{name}: {answer()}")
with model.disable_adapter():
    print(f"none: {answer()}")
