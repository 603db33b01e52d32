"""Sample from one of GreenBitAI's 2-bit Llamas, with none of low_bit_llama installed.

python examples/sample_greenbit.py GreenBitAI/LLaMA-2-7B-2bit-groupsize8 --prompt "The difference between"
"""

import argparse

import torch
from transformers import AutoTokenizer

import quantlinear as ql

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="hub name or folder")
parser.add_argument("--prompt", default="The difference between Python and C++ is")
parser.add_argument("--max-new-tokens", type=int, default=64)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

# Bits, group size and variant all follow from the tensors.
model = ql.load(options.model, device_map="auto")
# A cast changes the activations and the float weights. Codes and scales stay as they are.
model = model.half()
print(ql.explain(model).splitlines()[-1])

tokenizer = AutoTokenizer.from_pretrained(options.model)
inputs = tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
torch.manual_seed(options.seed)
tokens = model.generate(
    **inputs, do_sample=True, temperature=0.8, top_p=0.9, max_new_tokens=options.max_new_tokens
)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
