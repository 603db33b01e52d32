"""gptqmodel's side of quality.py. It patches transformers as it is imported, so it gets its own process."""

import json
import sys
import time
from pathlib import Path

import gptqmodel
import torch

job, folder = json.load(sys.stdin), Path(sys.argv[1])
torch.set_num_threads(job["threads"])
config = gptqmodel.QuantizeConfig(
    bits=job["bits"],
    group_size=job["group_size"],
    sym=False,
    desc_act=True,
    mse=2.4 if job["clip"] else 0.0,  # the norm of GPTQ's own clip search
    device="cpu",
)
model = gptqmodel.GPTQModel.load(job["model"], config, dtype=torch.float32)
rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in job["ids"]]
start = time.perf_counter()
model.quantize(rows, backend=gptqmodel.BACKEND.GPTQ_TORCH)
seconds = time.perf_counter() - start
model.save(str(folder))
peer = f"gptqmodel={gptqmodel.__version__} torch={torch.__version__}"
(folder / "run.json").write_text(json.dumps({"seconds": seconds, "peer": peer}))
