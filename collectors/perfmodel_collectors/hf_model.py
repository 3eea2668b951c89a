"""The transformers backend: the library's own model classes, run as its Trainer runs them."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
import transformers
import transformers.modeling_utils
from torch import Tensor, nn

from perfmodel_collectors import hf_adapters
from perfmodel_collectors.dpo import preference_loss
from perfmodel_collectors.experts import stacked_experts, unstack
from perfmodel_collectors.hf_config import config_keys
from perfmodel_collectors.hf_towers import TOWER_MODULES, WITH_TOWER, whole_keys
from perfmodel_collectors.kernels import require_kernels
from perfmodel_collectors.order import Job, Refused
from perfmodel_collectors.weights import without_storage

_LANGUAGE_HEADS = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}


class WithLoss(nn.Module):
    """Keeps only the loss of the model's output, as the Trainer does."""

    def __init__(self, model: nn.Module, job: Job) -> None:
        super().__init__()
        self.model, self._job = model, job
        self.reference: WithLoss | None = None

    def layers(self) -> list[nn.Module]:
        return list(_layers(self.model))

    def forward(self, **batch: Tensor) -> Tensor:
        if self._job.training.objective == "dpo":
            reference = self.reference and self.reference.model
            return preference_loss(self.model, reference, batch["input_ids"])
        return self.model(**batch).loss

    def quantize(self, device: torch.device) -> None:
        hf_adapters.quantize(self.model, self.layers(), self._job, device)

    def offloading(self) -> Any:
        """Around a forward and backward pass, as in TRL's `activation_offloading`."""
        trl = importlib.import_module("trl.models.activation_offloading")
        # It leaves the head out, but would not find that of a model with injected adapters.
        parts = nn.ModuleDict({"lm_head": self.model.lm_head, "model": self.model})
        return trl.get_act_offloading_ctx_manager(parts)


def build(job: Job) -> nn.Module:
    training = job.training
    with without_storage():
        whole = WithLoss(model := _from_config(job), job)
        if training.method == "lora":
            hf_adapters.add_adapters(model, whole.layers(), job)
        elif training.method == "qlora":
            hf_adapters.drop_matrices(whole.layers())
        elif training.objective == "dpo":
            whole.reference = WithLoss(_from_config(job), job).requires_grad_(False)
    if training.fused_kernels:
        liger = importlib.import_module("liger_kernel.transformers")
        liger._apply_liger_kernel_to_instance(
            model, fused_linear_cross_entropy=training.loss == "chunked"
        )
    if training.recompute == "full":
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    require_kernels(whole, job)
    return whole.train()


def _from_config(job: Job) -> Any:
    training, architecture, keys = job.training, job.model.architecture, config_keys(job)
    attention = "flash_attention_2" if training.attention == "flash" else training.attention
    if training.attention == "flash" and not importlib.util.find_spec("flash_attn"):
        raise Refused("training.attention is flash, but flash-attn is not installed. Use sdpa.")
    if job.model.vision:
        architecture, keys = WITH_TOWER[architecture], whole_keys(job, keys)
    library = f"transformers {transformers.__version__}"
    if architecture not in transformers.CONFIG_MAPPING:
        raise Refused(f"model.architecture is {architecture}, which {library} lacks.")
    config = transformers.AutoConfig.for_model(architecture, **keys)
    try:
        model = _auto_class(job).from_config(config, attn_implementation=attention)
    except ValueError as error:
        if "does not support" not in str(error):
            raise
        raise Refused(
            f"training.attention is {training.attention}, but {library} has none for "
            f"{architecture}. Use eager."
        ) from None
    head = model.get_output_embeddings()
    if head is not None and not job.model.tied_embeddings:  # T5's class ties it regardless
        head.weight = nn.Parameter(head.weight.detach())
    if training.grouped_experts is False:
        unstack(model)
    elif training.grouped_experts and job.model.experts and not stacked_experts(model):
        raise Refused(f"training.grouped_experts is true, but {library} loops over its experts.")
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in TOWER_MODULES and not training.train_vision:
            module.requires_grad_(False)
    return model


def _auto_class(job: Job) -> Any:
    if job.model.vision:
        return transformers.AutoModelForImageTextToText
    if job.model.family in ("vit", "swin"):
        return transformers.AutoModelForImageClassification
    if job.training.objective == "classification":
        return transformers.AutoModelForSequenceClassification
    return getattr(transformers, _LANGUAGE_HEADS.get(job.model.family, "AutoModelForCausalLM"))


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)
