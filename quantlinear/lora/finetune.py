"""Train a LoRA adapter with transformers' Trainer, in a folder from which a stopped run can go on."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments, set_seed

from quantlinear.formats.files import read_json
from quantlinear.formats.writing import write_json
from quantlinear.lora.data import collate, windows
from quantlinear.lora.prepare import prepare_for_training
from quantlinear.lora.saving import list_adapters, save_adapters
from quantlinear.lora.settings import RUN_FILE, Settings
from quantlinear.model.tokens import context_length


def describe_run(settings: Settings, documents: Sequence[Tensor], **others: Any) -> dict[str, Any]:
    """Everything that a resumed run must share with its start."""
    digest = hashlib.sha256()
    for ids in documents:
        digest.update(len(ids).to_bytes(8, "little") + ids.numpy().tobytes())
    run = {**asdict(settings), "data": digest.hexdigest(), **others}
    del run["save_steps"]
    return json.loads(json.dumps(run))


def check_output(folder: Path, run: Mapping[str, Any], resume: bool) -> None:
    # A run that stopped before its first checkpoint has left nothing to lose.
    if not folder.exists() or (folder.is_dir() and all(file.name == RUN_FILE for file in folder.iterdir())):
        return
    if not (folder / RUN_FILE).is_file():
        raise FileExistsError(
            f"{folder} exists and is not an empty folder: choose another, nothing is overwritten"
        )
    if not resume:
        raise FileExistsError(
            f"{folder} holds an earlier run: add --resume to go on, or choose another folder"
        )
    earlier = read_json(folder / RUN_FILE)
    for key, value in run.items():
        if earlier.get(key) != value:
            change = "other data" if key == "data" else f"{key}={earlier.get(key)}, not {value}"
            raise ValueError(f"cannot resume: the run in {folder} began with {change}")


def finetune(
    model: PreTrainedModel,
    documents: Sequence[Tensor],
    folder: Path,
    settings: Settings,
    run: Mapping[str, Any],
    targets: Sequence[str] | None = None,
    checkpointing: bool = True,
) -> None:
    """Train from the last whole checkpoint in `folder`, if any, and leave a plain PEFT adapter there."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} is not a causal language model")
    highest = max(int(ids.max()) for ids in documents)
    if highest >= model.get_input_embeddings().weight.shape[0]:  # type: ignore[index]
        raise ValueError(f"the tokenizer gives token {highest}, which the model does not have")
    length = min(settings.max_length, context_length(model) or settings.max_length)
    examples = list(windows(documents, length))
    set_seed(settings.seed)
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        target_modules=list(targets) if targets else "all-linear",
        task_type="CAUSAL_LM",
    )
    adapted = prepare_for_training(model, config, checkpointing=checkpointing)
    trainable = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    arguments = _training_arguments(settings, folder, model)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / RUN_FILE, run)
    print(
        f"training {sum(map(torch.numel, trainable)):,} parameters on {sum(map(len, documents)):,} tokens "
        f"in {len(examples):,} windows",
        file=sys.stderr,
    )
    checkpoint, finished = _last_checkpoint(folder)
    if checkpoint is not None:
        print(f"resuming from {checkpoint}", file=sys.stderr)
    if checkpoint is not None and finished:
        adapted.load_adapter(checkpoint, "default")
    else:
        callbacks: list[TrainerCallback] = [_Guard(trainable)]
        trainer = Trainer(adapted, arguments, collate, examples, callbacks=callbacks)  # type: ignore[arg-type]
        trainer.train(resume_from_checkpoint=checkpoint)
    save_adapters(adapted, folder)
    list_adapters(adapted, folder, with_base=False)
    print(f"the adapter is in {folder}", file=sys.stderr)


def in_training_dtype(model: PreTrainedModel) -> PreTrainedModel:
    """A CPU trains in float32, unless both it and the model have bfloat16. Emulating that is far slower."""
    has_bfloat16 = model.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return model.float() if model.device.type == "cpu" and not has_bfloat16 else model


def _training_arguments(settings: Settings, folder: Path, model: PreTrainedModel) -> TrainingArguments:
    devices = {parameter.device for parameter in model.parameters()}
    on_gpu = model.device.type == "cuda"
    if len(devices) == 1 and model.device.index:
        raise ValueError(f"Trainer works on the first GPU: choose {model.device} with CUDA_VISIBLE_DEVICES")
    mixed = model.dtype != torch.float32
    if model.dtype == torch.float16 and not on_gpu:
        raise ValueError("float16 gradients would underflow, as only a GPU scales the loss: use bfloat16")
    bf16 = mixed and (not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False))
    arguments = TrainingArguments(
        str(folder),
        learning_rate=settings.learning_rate,
        warmup_steps=settings.warmup_steps,
        num_train_epochs=settings.epochs,
        max_steps=settings.max_steps or -1,
        per_device_train_batch_size=settings.batch_size,
        gradient_accumulation_steps=settings.gradient_accumulation,
        save_steps=settings.save_steps,
        save_total_limit=2,
        seed=settings.seed,
        logging_steps=10,
        logging_first_step=True,
        logging_nan_inf_filter=False,
        report_to="none",
        remove_unused_columns=False,
        dataloader_pin_memory=on_gpu,
        use_cpu=model.device.type == "cpu",
        bf16=bf16,
        fp16=mixed and not bf16,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or Trainer would copy the model to every GPU at every step
    return arguments


def _last_checkpoint(folder: Path) -> tuple[str | None, bool]:
    """The path, and whether training had ended. Trainer writes its state last, so that marks a whole one."""
    found = []
    for path in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            state = read_json(path)
        except ValueError:
            continue
        found.append((state["global_step"], str(path.parent), state["global_step"] >= state["max_steps"]))
    return max(found)[1:] if found else (None, False)


class _Guard(TrainerCallback):
    def __init__(self, trainable: list[Any]) -> None:
        self.trainable = trainable

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Dropout then depends on the step alone, and not on where a run was stopped.
        torch.manual_seed(args.seed * 1_000_003 + state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_log or control.should_save or control.should_training_stop:
            if not torch.nn.utils.get_total_norm(self.trainable).isfinite():
                raise ValueError(
                    f"training diverged by step {state.global_step}: try a lower learning rate, or float32"
                )
