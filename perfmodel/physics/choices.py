"""What a job really runs, decided once from the job, its framework, its model's code and its GPU.

The rest of `physics` reads these choices, and never a framework's name or a model's family.
"""

import math
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from perfmodel.spec.families import STRUCTURES, TOWER, Structure
from perfmodel.spec.frameworks import FRAMEWORKS, Habits, NormStyle, OptimizerImpl
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import DTYPE_BYTES, ChunkStyle, Dispatcher, Job, LossStyle
from perfmodel.spec.model import Vision
from perfmodel.spec.models import architecture_code
from perfmodel.spec.settled import Settled, settled_of
from perfmodel.spec.spellings import target_roles

# Bytes of one element.
FP32 = 4
HALF = 2
BYTE = 1
INDEX = 8

# With fewer on a stage, one eager layer could outweigh all that recomputation saves.
_LAYERS_THAT_PAY = 8

# How routed experts run. grouped: one product for all. modules: a Python loop over modules of
# their own. slices: a Python loop over the slices of one parameter.
Experts = Literal["grouped", "modules", "slices"]


class Batch(NamedTuple):
    """What decides a batch's kernels. Its size and length are arguments of the formulas."""

    target_share: float = 1.0  # the decoder's tokens for each of the encoder's
    ragged: bool = False  # samples are padded, or hold several documents
    fills_window: bool = False  # it is as long as the sliding window
    # Patches for each token: in all images, in one image or square of it, and in one window.
    patches: float = 0.0
    image: float = 0.0
    image_window: float = 0.0
    joined: int = 1  # samples in one row, all of whose scores are computed


class Choices(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Nothing here depends on the number of replicas, so many layouts share their operators."""

    habits: Habits
    structure: Structure
    batch: Batch
    cpu: bool

    # Types, as bytes of one element
    compute: int  # what a matrix product takes and gives
    stored: int  # a trained weight at rest
    weight: int  # weights as the forward pass meets them
    stream: int  # the residual stream
    adapter: int
    gradient: int  # in which gradients accumulate
    reduced: int  # and in which they are sent
    master_weights: bool  # the optimizer owns an fp32 copy of 16-bit weights
    autocast: bool
    narrow: float  # above 0: the layers' matrices are multiplied in fp8 or fp4, of this size
    block_scaled: bool
    caches_narrow: bool  # a matrix and its transpose are kept so, beside the 16-bit weights

    # What is trained
    frozen: bool  # the model's own weights
    frozen_layers: int  # the first ones, which have no adapters either
    trains_ends: bool  # the token table and the head
    saved_modules: tuple[str, ...]  # of those two: a copy is trained, and the original kept
    trains_vision: bool
    input_gradients: bool  # frozen or not, the embeddings' output is given a gradient
    lora_rank: int
    lora_roles: frozenset[str]
    lora_dropout: bool
    fused_adapters: bool
    quantization: str | None
    expert_quantization: str | None
    double_quantization: bool
    unpacks_in_python: bool
    adds_gradients: bool  # a kernel of its own adds each micro-batch's to the sum
    optimizer_impl: OptimizerImpl

    # Attention
    attention: Literal["flash", "sdpa", "eager"]
    masks: bool  # sdpa is given a mask wherever its causal flag won't do
    lacks_grouped_kernel: (
        bool  # given grouped keys and no mask, sdpa falls back to plain arithmetic
    )
    repeats_kv: bool
    copies_heads: bool
    fp32_softmax: bool
    fused_softmax: bool
    attention_sinks: bool
    value_norm: bool
    dense_mask: bool

    # The rest of a layer
    compiled: bool
    fused: bool  # rotary positions and the activation
    norm: NormStyle
    norm_keeps_input: bool  # beside its copy in fp32
    parallel_branches: bool  # attention and the MLP read the same input
    mixer_kernels: bool
    splits_mixer_input: bool  # a linear module for each part of it
    offloads_activations: bool
    layer_scale: bool = False  # a learned vector multiplies each block's output

    # Experts
    experts: Experts
    loops_grouped_product: bool  # PyTorch runs it as a product for each expert, from C++
    dispatcher: Dispatcher
    gates_shared_expert: bool
    clamps_gate: bool
    weighs_in_activation: bool  # its own kernel applies the routing weights
    fp32_router: bool
    fp32_routing: bool  # the weights with which the experts' outputs are added up
    merges_adapters: bool  # of stacked experts: into a copy of their weights, in every pass
    merged: bool = False  # true only for the operators inside such experts
    names_reach_experts: bool  # targeting `up` adapts the routed experts too

    # The head and the loss
    classifies: bool
    shares_head: bool  # the head's matrix is the token table
    vocab_multiple: int
    loss: Literal["standard", "fused", "chunked"]
    loss_style: LossStyle
    chunk_style: ChunkStyle
    copies_logits: bool
    compiles_loss: bool
    gathers_logits: bool
    reference_pass: bool  # the reference model runs too, or the policy with its adapters off
    old_pass: bool  # GRPO takes the log-probabilities of what it has sampled, before it trains

    # How a layer is split
    tp: int
    sp: int  # ranks that split the sequence between the tensor-parallel regions
    ep: int
    etp: int
    context: Literal["ring", "all-to-all"] | None

    @property
    def linear_input(self) -> float:
        """What a trained linear map saves of one input."""
        return self.narrow or self.compute

    @property
    def adapts_all(self) -> bool:
        """Then a linear module that has no role gets an adapter too."""
        return self.lora_roles.issuperset(target_roles("all-linear"))

    @property
    def casts_weights(self) -> bool:
        """Autocast makes a 16-bit copy of each matrix in every pass."""
        return self.weight > self.compute and not self.quantization

    @property
    def forward_passes(self) -> int:
        return 1 + self.reference_pass + self.old_pass

    def widened(self, size: int) -> int:
        """What CUDA's autocast makes of the input of softmax, layer_norm and pow."""
        return FP32 if self.autocast and not self.cpu else size

    def mask(self, size: int) -> int:
        """Dropout saves a byte on a GPU; on a CPU, noise of its input's type."""
        return size if self.cpu else BYTE


def batch_of(job: Job, length: float) -> Batch:
    """A batch of the job whose longest sample has this length."""
    model, training = job.model, job.training
    target = training.target_len if STRUCTURES[model.family].has_decoder else None
    several = training.micro_batch > 1 or training.objective == "dpo"
    padded = several and (training.mean_seq_len or training.seq_len) < training.seq_len
    packing = training.packing_mask if training.attention != "flash" else None
    batch = Batch(
        target / training.seq_len if target else 1.0,
        padded or training.document_len is not None or packing is not None,
        0 < model.sliding_window <= length,
        joined=training.micro_batch if packing == "batch" else 1,
    )
    if not (model.vision and training.images and training.image_tokens):
        return batch
    vision = model.vision
    patches = training.image_tokens * vision.merge
    together = min(patches, (vision.image_size // vision.patch_size) ** 2 or patches)
    if vision.joins_images and training.attention != "flash":
        together = math.ceil(patches * training.images * training.micro_batch)
    return batch._replace(
        patches=training.images * patches / length,
        image=together / length,
        image_window=min(together, vision.window or together) / length,
    )


def at_any_size(job: Job) -> Job:
    """The job without its batch and length, so that a sweep over those shares what is cached."""
    training, parallel = job.training, job.parallel
    buffered = parallel.pp > 1 and FRAMEWORKS[job.framework].buffers_micro_batches
    each_counts = buffered or parallel.schedule == "gpipe"
    enough = training.grad_accum if each_counts else 2 * parallel.pp + 2
    bare = replace(
        training,
        seq_len=1,
        micro_batch=1,
        global_batch=1,
        grad_accum=min(training.grad_accum, enough),
        target_len=None,
        mean_seq_len=None,
        document_len=None,
        image_tokens=None,
    )
    return replace(job, training=bare)


def is_fsdp(job: Job) -> bool:
    return job.parallel.engine in ("fsdp1", "fsdp2")


@lru_cache(maxsize=4096)
def choices_of(job: Job, batch: Batch) -> Choices:
    model, training, parallel = job.model, job.training, job.parallel
    settled, gpu, structure = settled_of(job), gpu_of(job.hardware), STRUCTURES[model.family]
    habits, cpu = settled.habits, gpu.vendor == "cpu"
    code = _code_of(job)

    compute = DTYPE_BYTES[settled.compute_dtype]
    master_weights = _keeps_master_weights(job)
    stored = HALF if master_weights or training.precision.endswith("-pure") else FP32
    # FSDP's mixed precision hands the forward pass weights that are already in 16 bits.
    weight = compute if is_fsdp(job) else stored
    if training.quantization:
        weight = FP32 if settled.upcast_frozen else compute
    asked = training.autocast is not None or habits.always_autocast
    autocast = weight > compute or (compute < FP32 and settled.autocast and asked)
    narrow = _narrow_size(job)

    frozen = training.method != "full"
    compiled = habits.static_graph or compiles_layers(job)
    classifies = training.objective == "classification" or structure.reads_images
    lacks_flash = not cpu and (training.precision == "fp32" or not gpu.bf16)
    capped = model.attention_softcap and habits.writes_out_softcap and training.attention == "sdpa"
    no_kernel = "attention-sinks" in code and training.attention == "sdpa"
    attention = "eager" if capped or no_kernel or structure.staged else training.attention
    of_experts_only = training.quantization in ("mxfp4", "nvfp4")
    fp32_router = "fp32-router" in code and not autocast
    experts = _experts(job, settled, code)
    choices = Choices(
        habits=habits,
        structure=structure,
        batch=batch,
        cpu=cpu,
        compute=compute,
        stored=stored,
        weight=weight,
        # A norm's output is the stream where the norm comes last, and autocast widens it.
        stream=FP32
        if structure.post_norm and model.norm == "layer" and autocast and not cpu
        else weight,
        adapter=compute if is_fsdp(job) else DTYPE_BYTES[settled.adapter_dtype],
        gradient=DTYPE_BYTES[settled.grad_dtype],
        reduced=DTYPE_BYTES[settled.reduce_dtype],
        master_weights=master_weights,
        autocast=autocast,
        narrow=narrow,
        block_scaled=training.fp8_scaling in ("block", "mx"),
        caches_narrow=narrow > 0
        and master_weights
        and parallel.zero < 3
        and not training.fp8_weights,
        frozen=frozen,
        frozen_layers=training.frozen_layers,
        trains_ends=training.train_embeddings or not (frozen or training.frozen_layers),
        saved_modules=training.saved_modules,
        trains_vision=bool(training.train_vision),
        input_gradients=habits.transformers_models and training.recompute == "full",
        lora_rank=training.lora_rank or 0,
        lora_roles=frozenset(target_roles(training.lora_targets or ())),
        lora_dropout=training.lora_dropout > 0,
        fused_adapters=habits.fused_adapters and not training.lora_dropout,
        quantization=None if of_experts_only else training.quantization,
        expert_quantization=training.quantization if settled.quantize_experts else None,
        double_quantization=training.double_quantization,
        unpacks_in_python=habits.unpacks_in_python and not compiled,
        adds_gradients=training.grad_accum > 1 and parallel.engine != "megatron",
        optimizer_impl=settled.optimizer_impl,
        attention=attention,
        masks=attention == "sdpa" and habits.transformers_models,
        lacks_grouped_kernel=lacks_flash and habits.transformers_models,
        repeats_kv=habits.repeats_kv or (lacks_flash and not habits.transformers_models),
        # Joining the rotated part to the rest lays the queries out by head, and sdpa follows them.
        copies_heads=habits.copies_heads or ("partly-rotary" in code and attention == "sdpa"),
        fp32_softmax=capped or (habits.transformers_models and "plain-softmax" not in code),
        fused_softmax=compiled or (habits.fused_softmax and settled.fused_kernels),
        attention_sinks="attention-sinks" in code,
        value_norm="value-norm" in code,
        dense_mask=training.dense_mask,
        compiled=compiled,
        fused=settled.fused_kernels or compiled,
        norm=_norm_style(job, settled, code),
        norm_keeps_input=structure.has_decoder and habits.transformers_models,
        parallel_branches="parallel-branches" in code or model.norms_per_layer == 1,
        mixer_kernels=settled.mixer_kernels,
        splits_mixer_input="split-mixer-input" in code,
        offloads_activations="activations" in training.offload
        or (habits.offloads_checkpoints and training.recompute == "full"),
        experts=experts,
        loops_grouped_product=experts == "grouped"
        and habits.transformers_models
        and not gpu.grouped_mm,
        # peft finds stacked experts by their old modules' names only where it has a conversion.
        names_reach_experts="bare-experts" not in code
        or habits.fused_adapters
        or experts == "modules",
        dispatcher=settled.dispatcher,
        gates_shared_expert="gated-shared-expert" in code,
        fp32_router=fp32_router,
        fp32_routing=fp32_router or "fp32-routing" in code,
        weighs_in_activation=settled.fused_kernels,
        clamps_gate="clamped-gate" in code,
        # Stacked experts are bare parameters, which peft adapts with its ParamWrapper.
        merges_adapters=habits.transformers_models and not habits.fused_adapters,
        classifies=classifies,
        shares_head=model.tied_embeddings and parallel.pp == 1 and not habits.unties_head,
        vocab_multiple=habits.vocab_multiple * parallel.tp,
        loss=training.loss,
        loss_style=settled.loss_style,
        chunk_style=settled.chunk_style,
        copies_logits=settled.copies_logits,
        compiles_loss=(training.compile or habits.static_graph) and settled.compile_loss,
        gathers_logits=parallel.tp > 1 and not settled.split_logits,
        reference_pass=training.objective in ("dpo", "grpo") and not training.reference_free,
        old_pass=_is_off_policy(job),
        tp=parallel.tp,
        sp=parallel.tp if parallel.sp else 1,
        ep=parallel.ep,
        etp=_expert_split(job) if model.experts else 1,
        context=parallel.cp_mode if parallel.cp > 1 else None,
    )
    return _shared(choices)


def _is_off_policy(job: Job) -> bool:
    """Whether other weights, or other kernels, made the completions than those that train."""
    generation = job.generation
    if generation is None:
        return False
    return generation.engine == "vllm" or generation.reuses > 1 or bool(generation.rollout_batch)


def frozen_choices(choices: Choices) -> Choices:
    """For layers that learn nothing."""
    return replace(choices, frozen=True, lora_roles=frozenset())


def tower_choices(vision: Vision, choices: Choices) -> Choices:
    """A tower is never split by sequence, and needs a mask only to keep joined images apart."""
    own = replace(
        choices if choices.trains_vision else frozen_choices(choices),
        structure=TOWER,
        # Qwen's 3-D convolution starts the stream, and no table in fp32 widens it.
        stream=choices.compute if vision.frames > 1 else choices.stream,
        sp=1,
        context=None,
        masks=vision.joins_images and choices.attention != "flash",
        batch=choices.batch._replace(ragged=True, joined=1),
        attention="sdpa" if choices.attention_sinks else choices.attention,
        parallel_branches=False,
        layer_scale=vision.layer_scale,
        # sdpa is called for each image or window, and the results are joined.
        copies_heads=vision.fused_qkv and choices.attention == "sdpa",
    )
    return replace(own, norm="early-cast") if own.norm == "late-cast" else own


@lru_cache(maxsize=4096)
def _shared(choices: Choices) -> Choices:
    """One object for all equal ones, which every cache then knows without comparing fields."""
    return choices


def _code_of(job: Job) -> list[str]:
    """Words for the ways in which transformers' code for the model differs from Llama's."""
    if not FRAMEWORKS[job.framework].transformers_models:
        return []
    return architecture_code(job.model.architecture or STRUCTURES[job.model.family].architecture)


def compiles_layers(job: Job) -> bool:
    """A graph break inside a checkpoint leaves all of it uncompiled, and transformers' flash
    attention breaks the graph (modeling_flash_attention_utils.py reads the lengths on the host)."""
    training = job.training
    return training.compile and not (
        FRAMEWORKS[job.framework].transformers_models
        and training.attention == "flash"
        and (training.recompute, training.recompute_fraction) == ("full", 1)
        and job.model.layers >= _LAYERS_THAT_PAY * job.parallel.pp
    )


def _keeps_master_weights(job: Job) -> bool:
    """FSDP keeps none: its shards are the fp32 copy."""
    precision = job.training.precision
    if precision in ("fp8", "fp4"):
        return job.parallel.engine in ("megatron", "deepspeed")
    if precision.endswith("-amp"):
        return FRAMEWORKS[job.framework].static_graph
    return precision.endswith("-master") and not is_fsdp(job)


def _narrow_size(job: Job) -> float:
    """With its share of the scales: MXFP8 has a byte for 32 elements, and NVFP4 one for 16."""
    if job.training.precision == "fp4":
        return BYTE / 2 + BYTE / 16
    if job.training.precision == "fp8":
        return BYTE + BYTE / 32 * (job.training.fp8_scaling == "mx")
    return 0.0


def _norm_style(job: Job, settled: Settled, code: list[str]) -> NormStyle:
    if compiles_layers(job):
        return "fused"
    if settled.fused_norm:  # on a CPU, torch's rms_norm is a composite of plain operators
        return "late-cast" if job.hardware.gpu == "cpu" else "fused"
    late = "late-cast-norm" in code or settled.habits.norm == "late-cast"
    return "late-cast" if late else "early-cast"


def _experts(job: Job, settled: Settled, code: list[str]) -> Experts:
    """Every implementation of expert parallelism groups the experts that a rank holds."""
    spread = job.parallel.ep > 1 and job.training.grouped_experts is None
    if settled.grouped_experts or spread:
        return "grouped"
    return "slices" if "sliced-experts" in code else "modules"


def _expert_split(job: Job) -> int:
    """Megatron splits an expert over `tp` unless that would take more GPUs than there are."""
    parallel = job.parallel
    room = job.hardware.gpus // (parallel.pp * parallel.ep)
    return parallel.etp or (parallel.tp if room % parallel.tp == 0 else 1)
