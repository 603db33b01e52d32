"""Build a model on the meta device, quantize it to 8 bits as its shards stream in, add a LoRA and generate.

python examples/stream_to_8bit.py HuggingFaceTB/SmolLM2-135M --prompt "Once upon a time"

`ql.load(name, quantize=config)` does the first steps in one call. This is for loaders of your own.
"""

import argparse
from pathlib import Path

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import quantlinear as ql

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="hub name or folder of a float Llama, or a model with the same layout")
parser.add_argument("--prompt", default="Once upon a time")
parser.add_argument("--max-new-tokens", type=int, default=32)
options = parser.parse_args()

folder = Path(options.model)
if not folder.is_dir():
    folder = Path(snapshot_download(options.model, allow_patterns=["model*.safetensors"]))

# Parameters go to the meta device and take no memory. Buffers, such as the rotary table, are real.
with init_empty_weights():
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))

config = ql.QuantConfig(bits=8, group_size=128, symmetric=True)
for shard in sorted(folder.glob("model*.safetensors")):
    with safe_open(shard, "pt", backend="pread") as tensors:
        for key in tensors.keys():
            name, _, part = key.rpartition(".")
            module = model.get_submodule(name)
            module.load_state_dict({part: tensors.get_tensor(key)}, strict=False, assign=True)
            # A layer is complete once its weight and its bias are in, which may take two shards.
            complete = not any(parameter.is_meta for parameter in module.parameters())
            if type(module) is torch.nn.Linear and complete and module is not model.get_output_embeddings():
                model.set_submodule(name, ql.QuantLinear.from_linear(module, config))
model.tie_weights()
if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
    raise SystemExit(f"the checkpoint lacks {missing[0]}")
print(ql.explain(model).splitlines()[-1])

model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
model.to("cuda" if torch.cuda.is_available() else "cpu").eval()

tokenizer = AutoTokenizer.from_pretrained(options.model)
inputs = tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
tokens = model.generate(**inputs, do_sample=False, max_new_tokens=options.max_new_tokens)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
