"""A Hypothesis strategy for valid jobs of every kind."""

from hypothesis import assume
from hypothesis import strategies as st

from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.frameworks import FRAMEWORKS
from perfmodel.spec.resolve import resolve

MODELS = "llama-3.1-8b mistral-7b qwen2.5-0.5b gpt2 mixtral-8x7b bert-base-uncased t5-base"
SMALL = {"layers": 6, "hidden": 1024, "heads": 8, "vocab": 32000}
MAMBA = {"width": 2048, "state": 16}
HYBRIDS = [
    "qwen3.5-9b",
    SMALL | {"pattern": "M-M*", "mixer": {"kind": "mamba2", "heads": 32, "groups": 2, **MAMBA}},
    SMALL | {"pattern": "(M-)(*-)", "mixer": {"kind": "mamba1", "rank": 64, **MAMBA}},
    SMALL | {"pattern": "(M+*-)", "mixer": {"kind": "short-conv"}, "mtp_layers": 1},
]
CHOICES = {
    "model": [*MODELS.split(), "google/vit-base-patch16-224", "qwen2.5-vl-3b", *HYBRIDS],
    "framework": list(FRAMEWORKS),
    "hardware.gpu": ["A100-80GB", "H100", "RTX 3090", "L40S", "MI300X", "B200", "T4"],
    "hardware.gpus": [1, 2, 4, 8, 64],
    "training.seq_len": [128, 512, 2048, 8192],
    "training.micro_batch": [1, 2, 4, 16],
    "training.grad_accum": [1, 4, 32],
    "training.precision": ["bf16", "fp16", "fp32", "bf16-pure", "bf16-master", "fp8"],
    "training.optimizer": [
        "adamw",
        "adamw",
        "adamw-8bit",
        "adafactor",
        "sgd",
        "muon",
        "adamw-4bit",
    ],
    "training.recompute": ["none", "selective", "full"],
    "training.attention": ["flash", "sdpa", "eager"],
    "training.method": ["full", "full", "lora", "qlora"],
    "training.loss": ["standard", "chunked"],
    "training.objective": [None, None, "dpo"],
    "training.offload": [None, None, None, ["optimizer"], ["activations"]],
    "training.frozen_layers": [None, None, None, 2],
    "parallel.zero": [0, 1, 2, 3],
    "parallel.tp": [1, 1, 2],
    "parallel.pp": [1, 1, 2],
}


def images_for(model):
    return {"training.images": 1, "training.image_tokens": 100} if model == "qwen2.5-vl-3b" else {}


@st.composite
def jobs(draw):
    fields = {name: draw(st.sampled_from(options)) for name, options in CHOICES.items()}
    fields["hardware.gpus"] *= fields["parallel.tp"] * fields["parallel.pp"]
    fields |= images_for(fields["model"])
    try:
        return resolve(fields)
    except InvalidJob:
        assume(False)


def is_rearranged_by_depth(job):
    """Another layer can move an unlike one to another stage, or in among the recomputed ones."""
    model, habits = job.model, FRAMEWORKS[job.framework]
    unlike = model.pattern or model.decoder_layers or model.dense_layers or model.sliding_window
    unlike = unlike or model.vision or model.mtp_layers or job.training.frozen_layers
    partly = job.training.recompute_fraction < 1 or job.training.recompute == "selective"
    if job.parallel.pp > 1:
        return unlike or habits.stages_by_cost
    return unlike and partly


def is_lengthened_by_recomputing(job):
    """transformers' checkpoints send a gradient through a start that would have had none."""
    training = job.training
    unadapted = job.model.pattern and training.lora_targets not in (None, "all-linear")
    embeds = training.lora_rank and (training.images or job.model.family in ("bert", "t5"))
    idle = (
        training.frozen_layers
        or unadapted
        or embeds
        or (training.images and not training.train_vision)
    )
    return idle and FRAMEWORKS[job.framework].transformers_models
