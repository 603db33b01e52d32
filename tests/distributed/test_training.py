"""Trainer on two ranks reaches the adapter that one process does: DDP, FSDP2 and DeepSpeed ZeRO-2."""

import os
from importlib.util import find_spec

import peft
import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Trainer, TrainingArguments

import quantlinear as ql
from tests.adapters import assert_close, lora_config, quantized
from tests.distributed.ranks import ON_GPUS, Launch, checks_of
from tests.models import packed_layers
from tests.oracle import RECIPES, generator, random_weight

ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.randint(96, (8, 10), generator=generator(0))]
ZERO_2 = {
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1 << 16, "allgather_bucket_size": 1 << 16},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


def write_base(folder):
    """Each layer has another format."""
    model = quantized()
    for recipe, layer in zip(RECIPES, packed_layers(model).values(), strict=False):
        layer.set_packed(random_weight(recipe, layer.out_features, layer.in_features)[0])
    model.save_pretrained(folder)


class AnyDeviceTrainer(Trainer):
    """accelerate turns FSDP on for accelerators only, although torch's runs on gloo too."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        if self.args.fsdp and not self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            # accelerate keeps two states, and copies the second over the first now and then.
            for state in (self.accelerator.state, self.args.distributed_state):
                state.distributed_type = DistributedType.FSDP
            self.is_fsdp_enabled = True


class NoInt16Collectives(TorchDispatchMode):
    """NCCL has no such type, while some of gloo's collectives let it pass."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace:
            assert all(getattr(leaf, "dtype", None) != torch.int16 for leaf in tree_leaves(args)), function
        return function(*args, **(kwargs or {}))


def train(base, folder, resume=None, prepare=ql.prepare_for_training, **options):
    """Every step sees all rows, in any order. Unlike Adam, SGD shows a gradient of the wrong size."""
    AcceleratorState._reset_state(reset_partial_state=True)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    arguments = TrainingArguments(
        folder,
        max_steps=3,
        save_steps=2,
        per_device_train_batch_size=4 // ranks,
        gradient_accumulation_steps=2,
        optim="sgd",
        optim_args="momentum=0.5",  # torch cannot resume a sharded optimizer that has no state
        learning_rate=0.5,
        max_grad_norm=100.0,
        use_cpu=not (ranks > 1 and (ON_GPUS or "deepspeed" in options)),
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    if "deepspeed" in options and not ON_GPUS:
        # Without a GPU, accelerate takes each of DeepSpeed's ranks for the only one, for float models too.
        state = arguments.distributed_state
        state.num_processes, state.process_index = ranks, torch.distributed.get_rank()
        state.local_process_index = state.process_index
    model = ql.load(base)
    torch.manual_seed(0)
    trainer = AnyDeviceTrainer(prepare(model, lora_config()), arguments, train_dataset=ROWS)
    trainer.train(resume)
    with NoInt16Collectives():
        trainer.save_model()
    if ranks > 1:
        torch.distributed.barrier()
    return trainer


def assert_reaches_the_adapter(folder, resume=None, **options):
    trainer = train(folder.parent / "base", folder, resume, **options)
    expected = load_file(folder.parent / "single" / "adapter_model.safetensors")
    actual = load_file(folder / "adapter_model.safetensors")
    assert actual.keys() == expected.keys() and len(actual) == 28
    for key, tensor in expected.items():
        assert tensor.norm() > 0
        assert_close(actual[key], tensor, 1e-4)
    ql.inject_lora(ql.load(folder.parent / "base"), folder)
    return trainer


def check_ddp(folder):
    trainer = assert_reaches_the_adapter(folder)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)


def check_ddp_after_plain_peft(folder):
    assert_reaches_the_adapter(folder, prepare=peft.get_peft_model)


def check_fsdp2(folder):
    model = assert_reaches_the_adapter(folder, fsdp=True).model
    for layer in packed_layers(model).values():
        assert 2 * layer.qweight.to_local().numel() == layer.qweight.numel()
    for save in (model.save_pretrained, lambda target: ql.export(model, target)):
        with pytest.raises(ValueError, match="a base that FSDP has sharded"):
            save(folder / "whole")
    model.load_state_dict(model.state_dict())
    assert_reaches_the_adapter(folder.parent / "resumed", str(folder / "checkpoint-2"), fsdp=True)


def check_zero2(folder):
    """It comes last, as DeepSpeed leaves settings behind in the environment."""
    engine = assert_reaches_the_adapter(folder, deepspeed=ZERO_2).model_wrapped
    assert engine.zero_optimization_stage() == 2 and engine.dp_world_size == 2


def test_on_two_ranks(tmp_path, subtests):
    write_base(tmp_path / "base")
    train(tmp_path / "base", tmp_path / "single")
    skipped = {} if find_spec("deepspeed") else {"zero2": "needs deepspeed"}
    if torch.__version__ < "2.13":
        skipped["fsdp2"] = "this torch cannot shard integer parameters"
    names = checks_of(globals())
    launch = Launch(__name__, tmp_path, [name for name in names if name not in skipped])
    for name in names:
        with subtests.test(name):
            if name in skipped:
                pytest.skip(skipped[name])
            launch.assert_passed(name)


def test_loading_on_one_rank_only_is_refused(monkeypatch):
    model = quantized()
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    with pytest.raises(ValueError, match="set it to false" if torch.__version__ >= "2.13" else "upgrade"):
        ql.prepare_for_training(model, lora_config())
