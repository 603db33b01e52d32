"""llama.cpp on the very weights of a quantized Llama. It needs `pip install gguf llama-cpp-python`."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import llama_cpp
import models
import numpy as np
import torch
from torch import Tensor

import quantlinear as ql


def write_gguf(model: torch.nn.Module, path: Path) -> None:
    """Every code and scale stays as it is."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, module in model.named_modules():
        if isinstance(module, ql.QuantLinear):
            blocks = _q4_0_blocks(module)
            if name.endswith(("q_proj", "k_proj")):
                # transformers rotates the two halves of a head together, and llama.cpp neighbouring pairs.
                blocks = blocks.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            kind = gguf.GGMLQuantizationType.Q4_0
            writer.add_tensor(f"{names.get_name(name)}.weight", blocks.numpy(), raw_dtype=kind)
        elif "weight" in module._parameters:
            dtype = torch.float32 if module.weight.dim() == 1 else torch.float16
            writer.add_tensor(f"{names.get_name(name)}.weight", module.weight.detach().to(dtype).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _q4_0_blocks(layer: ql.QuantLinear) -> Tensor:
    """A block is its scale, then 16 bytes of which byte i holds codes i and i + 16."""
    if layer.format != models.FORMATS["q4_0"].weight_format(layer.in_features, layer.out_features):
        raise ValueError(f"Q4_0 cannot hold {layer.format}")
    low, high = layer.packed.codes().unflatten(1, (-1, 2, 16)).unbind(2)
    scales = layer.scales.data.view(torch.uint8).unflatten(1, (-1, 2))
    return torch.cat([scales, low | high << 4], 2).flatten(1)


def build_features() -> str:
    """The instruction sets that this llama.cpp was built for. A build without AVX2 or NEON is no peer."""
    features = llama_cpp.llama_print_system_info().decode()
    if "AVX2 = 1" not in features and "NEON = 1" not in features:
        raise RuntimeError(f"llama.cpp was not built for this machine: {features}")
    return " ".join(part.split()[-3] for part in features.split("|") if part.strip().endswith("= 1"))


class Engine:
    """Through the C interface, as llama-bench: Python adds two calls and an argmax to each token."""

    def __init__(self, path: Path, context: int, flash_attention: bool) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = context, int(flash_attention)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self.context = model and llama_cpp.llama_init_from_model(model, options)
        if not self.context:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits after the last token. The next call overwrites them."""
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (self.vocabulary,))

    def greedy(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        self.clear()
        tokens = prompt
        for _ in range(count):
            tokens = [int(self.feed(tokens).argmax())]
            yield tokens[0]
