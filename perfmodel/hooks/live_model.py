"""What a live model, or its config, says of the job."""

from typing import Any

from perfmodel.hooks.guard import Unanswerable
from perfmodel.hooks.live_weights import DTYPES, add_trained
from perfmodel.probe.model_sketch import Core, ModelSketch, config_of, is_config, sketch_model
from perfmodel.readers.frameworks.choices import GROUPED, MIXER_KERNELS
from perfmodel.readers.hf.config import model_fields
from perfmodel.readers.model_choice import model_of, shape_draft
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.model import Model

# By the kind of mixer, what transformers imports with the model's code if it is installed.
_MIXER_PACKAGES = {
    "gated-delta": "fla.ops",
    "mamba1": "mamba_ssm",
    "mamba2": "mamba_ssm",
    "short-conv": "causal_conv1d",
}


def model_draft(model: Any) -> Draft:
    """Of a module, its sketch or its config. Raises `Unanswerable` for an unknown model."""
    if is_config(model):
        return _shape(config_of(model))
    sketch = model if isinstance(model, ModelSketch) else sketch_model(model)
    if (core := sketch.core) is None:
        raise Unanswerable(f"the formulas don't know a {sketch.name}")
    draft = _shape(core.config)
    draft.fields |= _kernels(sketch, core) | sketch.sharding
    if dtype := weights_dtype(sketch):
        draft.fields["training.load_dtype"] = dtype
    if core.name.endswith("Classification"):
        draft.fields["training.objective"] = "classification"
    if shape := model_of(draft):
        _add_experts(draft, core, shape)
        _add_mixer(draft, core, shape)
        add_trained(draft, sketch, core, shape)
    return draft


def weights_dtype(sketch: ModelSketch) -> str | None:
    floating = [weight for weight in sketch.weights if weight.dtype in DTYPES]
    return DTYPES[max(floating, key=lambda weight: weight.size).dtype] if floating else None


def _shape(config: dict[str, Any]) -> Draft:
    name = config["name_or_path"] or config["model_type"]
    try:
        draft = shape_draft({**model_fields(config, name), "name": name})
    except InvalidJob:
        raise Unanswerable(f"the formulas don't know a {config['model_type']} model") from None
    draft.unmodelled += draft.warnings  # each is an approximation
    draft.warnings = []
    return draft


def _kernels(sketch: ModelSketch, core: Core) -> dict[str, Any]:
    """What is off is left unsaid: a trainer may turn it on later."""
    fields: dict[str, Any] = {}
    if attention := core.attention:
        fused = "flash" in attention or "flex" in attention
        fields["training.attention"] = (
            "flash" if fused else "sdpa" if attention == "sdpa" else "eager"
        )
    if sketch.recomputes:
        fields["training.recompute"] = "full"
    if sketch.is_compiled:
        fields["training.compile"] = True
    if core.has_liger:
        fields |= {"training.loss": "chunked", "training.fused_kernels": True}
    return fields


def _add_experts(draft: Draft, core: Core, shape: Model) -> None:
    """Before transformers 5 there was no choice, and a model's own code may still have none."""
    if not shape.experts:
        return
    draft.fields[GROUPED] = core.experts_kernel != "eager"
    if core.experts_kernel not in ("eager", "auto", "grouped_mm"):
        what = f"the experts' kernel ({core.experts_kernel}) is taken for grouped_mm"
        draft.unmodelled.append(what)


def _add_mixer(draft: Draft, core: Core, shape: Model) -> None:
    if not shape.mixer:
        return
    if core.has_hub_kernels:
        draft.unmodelled.append("which kernels from the Hub the mixer runs")
    elif shape.mixer.kind != "gated-delta" and core.has_fast_path is not None:
        draft.fields[MIXER_KERNELS] = core.has_fast_path  # older code needs several packages
    else:
        draft.fields[MIXER_KERNELS] = _MIXER_PACKAGES[shape.mixer.kind] in core.mixer_packages
