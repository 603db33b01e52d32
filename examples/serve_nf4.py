"""Serve a merged float model as NF4, spread over the GPUs, the CPU and the disk. Each input line is a prompt.

echo "The lighthouse cat is" | python examples/serve_nf4.py merged --max-memory 0=20GiB cpu=30GiB

`quantlinear export BASE merged --lora ADAPTER --format dense` writes such a model.
"""

import argparse
import sys
from collections import Counter
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

import quantlinear as ql

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="hub name or folder of a float model")
parser.add_argument("--max-memory", nargs="+", default=[], metavar="DEVICE=SIZE", help="for weights alone")
parser.add_argument("--dtype", default="bfloat16", help="of activations and of what stays in floating point")
parser.add_argument("--offload-in", metavar="DIR", help="where what fits nowhere else waits; a real disk")
parser.add_argument("--max-new-tokens", type=int, default=64)
options = parser.parse_args()

limits = (limit.split("=") for limit in options.max_memory)
max_memory = {int(device) if device.isdigit() else device: size for device, size in limits}
tokenizer = AutoTokenizer.from_pretrained(options.model)

with TemporaryDirectory(dir=options.offload_in) as offload_folder:
    # Each weight is quantized as it is read, and the devices are filled by the packed sizes.
    model = ql.load(
        options.model,
        ql.QuantConfig(bits=4, group_size=64, codebook="nf4"),
        dtype=options.dtype,
        device_map="auto",
        max_memory=max_memory or None,
        offload_folder=offload_folder,
    )
    places = Counter(getattr(model, "hf_device_map", {"": str(model.device)}).values())
    print("modules on each device:", dict(places), file=sys.stderr)
    for line in sys.stdin:
        if prompt := line.strip():
            inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
            if model.device.type != "meta":  # or else accelerate moves the inputs
                inputs = inputs.to(model.device)
            tokens = model.generate(**inputs, do_sample=False, max_new_tokens=options.max_new_tokens)
            print(tokenizer.decode(tokens[0], skip_special_tokens=True), flush=True)
