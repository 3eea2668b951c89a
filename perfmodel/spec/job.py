"""The job: a model, the hardware, and how it is trained, with every default resolved.

A field that is `None` is left to the framework: `settled.settled_of` gives what it then does.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from perfmodel.spec.model import Model, OptionalDepth, Probability

JOB_VERSION = 1

Framework = Literal[
    "transformers",
    "pytorch",
    "torchtune",
    "torchtitan",
    "litgpt",
    "megatron",
    "nanotron",
    "composer",
    "oneflow",
    "other",
    "unsloth",
]
Precision = Literal[
    "fp32",
    "bf16-amp",
    "fp16-amp",
    "bf16-master",
    "fp16-master",
    "bf16-pure",
    "fp16-pure",
    "fp8",
    "fp4",
]
Optimizer = Literal[
    "adamw",
    "adamw-8bit",
    "paged-adamw",
    "paged-adamw-8bit",
    "adafactor",
    "sgd",
    "muon",
    "adamw-4bit",
]
Engine = Literal["ddp", "deepspeed", "fsdp1", "fsdp2", "megatron"]
Dtype = Literal["fp32", "bf16", "fp16"]
DTYPE_BYTES: dict[Dtype, int] = {"fp32": 4, "bf16": 2, "fp16": 2}
Offload = Literal["optimizer", "params", "activations"]
Quantization = Literal["nf4", "int8", "gptq4", "gptq8", "mxfp4", "nvfp4"]
# What `recompute: selective` redoes. attention: the scores and their softmax (Korthikanti et al.
# 2022). ops: all but attention and every other matrix product. layers: every other layer, whole.
Selective = Literal["attention", "ops", "layers"]
# How `loss: standard` treats the logits. upcast: casts them to fp32, then calls cross_entropy.
# plain: calls cross_entropy on them as they are. in-place: one fp32 copy becomes the softmax and
# then the gradient.
LossStyle = Literal["upcast", "plain", "in-place"]
# What `loss: chunked` does with a chunk's logits. discarded: takes their gradient at once (Liger).
# recomputed: makes them again in the backward pass. saved: keeps each chunk's softmax.
ChunkStyle = Literal["discarded", "recomputed", "saved"]
Dispatcher = Literal["all-to-all", "all-gather", "deepep"]
Module = Literal["attention", "norms", "latent", "mlp", "experts", "shared-experts", "activation"]

Count = Annotated[int, Meta(ge=1, le=1 << 20)]
Length = Annotated[int, Meta(ge=1, le=1 << 24)]
MeanLength = Annotated[float, Meta(ge=1, le=1 << 24)]
Amount = Annotated[float, Meta(ge=0.001, le=1e6)]


class Hardware(Struct, frozen=True, kw_only=True, cache_hash=True, omit_defaults=True):
    """The GPUs. `gpus.gpu_of` gives the catalogue's figures with these overrides applied."""

    gpu: str
    gpus: Count
    nodes: Count
    memory_gib: Annotated[float, Meta(ge=0.001, le=4096)] | None = None
    network_gbps: Amount | None = None
    interconnect: Literal["nvlink", "pcie"] | None = None
    host_memory_gib: Amount | None = None
    cluster: str | None = None
    tflops: Amount | None = None  # dense 16-bit peak
    bandwidth_gbs: Amount | None = None  # of the GPU's memory
    link_gbs: Amount | None = None  # GPU to GPU inside a node, one way


class Training(Struct, frozen=True, kw_only=True, cache_hash=True, omit_defaults=True):
    """What one optimizer step does."""

    seq_len: Length
    micro_batch: Count
    grad_accum: Count
    global_batch: Annotated[int, Meta(ge=1, le=1 << 40)]
    precision: Precision
    optimizer: Optimizer
    recompute: Literal["none", "selective", "full"]
    attention: Literal["flash", "sdpa", "eager"]
    method: Literal["full", "lora", "qlora"]
    loss: Literal["standard", "fused", "chunked"]  # fused: one 16-bit copy of the logits
    objective: Literal["lm", "dpo", "classification", "grpo"]
    compile: bool
    offload: tuple[Offload, ...]

    lora_rank: Annotated[int, Meta(ge=1, le=1 << 14)] | None = None
    # Out of `spellings.LORA_ROLES`; None without adapters.
    lora_targets: Literal["qv", "attention", "all-linear"] | tuple[str, ...] | None = None
    lora_dropout: Probability = 0.0
    adapter_dtype: Dtype | None = None
    train_embeddings: bool = False  # beside adapters or frozen layers: also the head
    quantization: Quantization | None = None  # set for qlora; mxfp4 and nvfp4 are of the experts
    upcast_frozen: bool | None = None  # qlora: unquantised layers are held in fp32
    reference_free: bool = False  # no reference model or pass: ORPO, SimPO, GRPO without KL
    load_dtype: Dtype | None = None  # only settles what a plain bf16 or fp16 means

    autocast: bool | None = None  # also on over 16-bit weights
    tf32: bool | None = None
    grad_dtype: Dtype | None = None  # in which gradients accumulate
    fp8_scaling: Literal["tensor", "block", "mx"] | None = None
    fp8_weights: bool = False  # weights are held in fp8, as with Megatron's --fp8-param-gather
    fused_kernels: bool | None = None  # norms, rotary positions and the gated activation
    optimizer_impl: Literal["foreach", "fused", "for-loop"] | None = None
    optimizer_in_backward: bool = False
    recompute_fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0  # of the layers
    grouped_experts: bool | None = None  # one kernel runs all experts, in place of a Python loop
    # Of the flash kernel. None: the second, or the vendor's own under Megatron.
    flash_version: Annotated[int, Meta(ge=1, le=4)] | None = None
    cuda_graphs: bool = False
    expandable_segments: bool = False
    empties_cache: bool = False  # the loop calls torch.cuda.empty_cache every few steps

    target_len: Length | None = None  # T5's decoder; seq_len when left out
    mean_seq_len: MeanLength | None = None  # unpacked data: time follows it, memory seq_len
    document_len: MeanLength | None = None  # packed data: attention stays inside a document
    eval_batch: Count | None = None  # per GPU; None when the job does not evaluate

    images: Annotated[float, Meta(ge=0, le=1 << 16)] = 0  # in a sample
    image_tokens: Length | None = None  # of each image, which count within seq_len
    train_vision: bool | None = None  # with adapters: the tower has them too
    frozen_layers: OptionalDepth = 0  # the first ones learn nothing, nor do the embeddings and head
    saved_modules: tuple[Literal["embeddings", "head"], ...] = ()  # peft trains a copy of each
    quantize_experts: bool | None = None  # false: routed experts stay in 16 bits
    mixer_kernels: bool | None = None  # fla's or mamba_ssm's, in place of the PyTorch fallback
    recompute_modules: tuple[Module, ...] = ()  # what `selective` runs again
    compile_loss: bool | None = None  # `compile` covers the loss too
    dense_mask: bool = False  # each batch comes with a mask of seq_len x seq_len bytes
    fused_norm: bool | None = None  # RMSNorm is one kernel, and is not written out in fp32
    loss_style: LossStyle | None = None
    chunk_style: ChunkStyle | None = None
    copies_logits: bool | None = None  # a fused or in-place loss is handed an fp32 copy of them
    selective: Selective | None = None
    double_quantization: bool = True  # nf4: the scales are quantised too
    offload_fraction: Annotated[float, Meta(ge=0, le=1)] = 1.0  # of ZeRO-3's offloaded optimizer
    half_states: bool = False  # DeepSpeed holds master weights and moments in 16 bits
    # How sdpa and eager keep packed documents apart: by a mask over each sample, or over the
    # whole micro-batch, which is then joined into one row.
    packing_mask: Literal["sample", "batch"] | None = None


class Parallel(Struct, frozen=True, kw_only=True, cache_hash=True, omit_defaults=True):
    """How the work is laid out over the GPUs."""

    dp: Count
    tp: Count
    pp: Count
    cp: Count
    ep: Count
    engine: Engine
    sp: bool
    zero: Annotated[int, Meta(ge=0, le=3)]
    chunks: Annotated[int, Meta(ge=1, le=4096)]
    bucket_mb: Amount | None = None

    shard_group: Count | None = None  # hybrid sharding: ranks that share one copy of the states
    distributed_optimizer: bool = False  # Megatron's: optimizer states are sharded even at zero 0
    etp: Count | None = None  # tensor parallelism inside an expert
    # sequential: layers spread over GPUs that take turns, as with device_map="auto"
    schedule: Literal["1f1b", "gpipe", "zero-bubble", "sequential", "dualpipe"] = "1f1b"
    first_stage_layers: OptionalDepth | None = None
    last_stage_layers: OptionalDepth | None = None
    cp_mode: Literal["ring", "all-to-all"] = "ring"
    unsharded_accumulation: bool | None = None  # gradients stay whole between micro-batches
    reduce_dtype: Dtype | None = None
    overlap: bool | None = None  # data-parallel traffic runs beside compute
    tp_overlap: bool = False
    stage_layers: tuple[OptionalDepth, ...] = ()  # of each stage, or each chunk, from the input
    dispatcher: Dispatcher | None = None  # of tokens to experts
    split_logits: bool | None = None  # with tp, each rank keeps its part of the vocabulary
    wraps_layers: bool = True  # false: FSDP gathers the whole model as one unit
    # ZeRO-3 leaves tensors of up to so many parameters gathered.
    persistence_threshold: Annotated[float, Meta(ge=0, le=1e30)] = 0.0


class Generation(Struct, frozen=True, kw_only=True, cache_hash=True, omit_defaults=True):
    """How a GRPO job makes its completions. The four after `engine` are vLLM's alone."""

    engine: Literal["vllm", "transformers"]
    colocated: bool  # on the training GPUs
    sleep: bool  # its memory is released while training
    memory_fraction: Annotated[float, Meta(gt=0, le=1)]  # of a GPU's whole memory
    tp: Count
    prompt_len: Length
    completion_len: Length
    samples_per_prompt: Count

    rollout_batch: Count | None = None  # completions made in one go; None: the global batch
    mean_prompt_len: MeanLength | None = None  # its part of training.mean_seq_len
    reuses: Count = 1  # how often each is trained on
    logprob_batch: Count | None = None  # of the passes without gradients; None: the micro-batch
    # On the host while generating. The reference model is there whenever it doesn't run.
    offload: tuple[Literal["params", "optimizer", "reference"], ...] = ()
    max_model_len: Length | None = None  # the longest sequence that vLLM allows; None: seq_len
    cuda_graphs: bool = True  # false with vLLM's enforce_eager
    gathers_weights: bool | None = None  # ZeRO-3: all at once. None: for `generate` alone
    padding_free: bool = False  # a micro-batch is one row, with logits for the prompts too


class Job(Struct, frozen=True, kw_only=True, cache_hash=True, omit_defaults=True):
    """One training job. Make one with `resolve`, and change one with `revise`."""

    version: int = field(default_factory=lambda: JOB_VERSION)  # so that it is never omitted
    model: Model
    hardware: Hardware
    framework: Framework
    training: Training
    parallel: Parallel
    generation: Generation | None = None  # GRPO's

    def to_dict(self) -> dict[str, Any]:
        """The job as plain data, valid as a job file."""
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return plain


def tokens_per_sample(job: Job) -> float:
    """What tokens_per_s counts of one sample: its mean length, and both halves of a DPO pair."""
    training = job.training
    length = training.mean_seq_len or training.seq_len
    return length * 2 if training.objective == "dpo" else length


def tokens_per_step(job: Job) -> float:
    return job.training.global_batch * tokens_per_sample(job)
