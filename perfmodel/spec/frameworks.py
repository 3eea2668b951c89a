"""The frameworks, one record each: their defaults, and how their code trains a model."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from perfmodel.spec.errors import shown
from perfmodel.spec.job import ChunkStyle, Engine, Framework, LossStyle, Selective
from perfmodel.spec.spellings import spelled

OptimizerImpl = Literal["foreach", "fused", "for-loop"]
# RMSNorm: one kernel; or written out in fp32, with the cast back before or after the weight.
NormStyle = Literal["fused", "early-cast", "late-cast"]


class Habits(Struct, frozen=True, kw_only=True, cache_hash=True):
    """A framework's habits. The defaults are those of a plain PyTorch training loop."""

    other_names: str = ""

    # What the fields that a job leaves out become
    attention: str = "sdpa"
    loss: str = "standard"
    recompute: str = "none"
    zero: int = 0  # on several GPUs
    engine: Engine = "ddp"  # for ZeRO 0 and 1
    sharded_engine: Engine = "fsdp2"  # for ZeRO 2 and 3
    full_precision: str = "amp"  # what plain 16-bit means when every weight is trained
    adapter_precision: str = "pure"  # and when the base is frozen

    # Layers
    tf32: bool = False
    always_autocast: bool = False  # also over 16-bit weights
    norm: NormStyle = "fused"
    fused_kernels: bool = False  # rotary positions and the gated activation
    fused_softmax: bool = False  # of eager attention, when the other kernels are fused
    vendor_attention: bool = False  # `flash` is cuDNN's kernel, or FlashAttention-3
    parallel_linears: bool = False  # linear modules are autograd functions written in Python
    repeats_kv: bool = False  # grouped keys and values are copied out for every head
    copies_qkv: bool = False  # attention's layout differs, and both layouts stay saved
    copies_heads: bool = False  # the heads' output is copied for the next linear map
    writes_out_softcap: bool = False  # capped scores take the place of sdpa
    transformers_models: bool = False  # its masks, fp32 softmax and quirks by architecture
    grouped_experts: bool = False
    mixer_kernels: bool = False  # it brings fla or mamba_ssm, or cannot run without them
    fused_adapters: bool = False  # one autograd function runs a block's matrices and their adapters
    offloads_checkpoints: bool = False
    shares_with_vllm: bool = False  # one copy of the weights both trains and generates
    selective: Selective = "attention"
    stops_early: bool = False  # a checkpoint reruns only what the backward pass needs
    regathers_inputs: bool = False  # with sp, a linear map gathers its input again in backward
    fp32_adapters: bool = False
    unpacks_in_python: bool = False  # 4-bit weights, with no kernel of their own

    # The head and the loss
    unties_head: bool = False  # a model's tied matrix is loaded twice
    quantises_head: bool = False
    slices_loss: bool = False  # the logits leave the model in fp32, and meet the loss in slices
    loss_style: LossStyle = "plain"
    chunk_style: ChunkStyle = "recomputed"
    compiles_loss: bool = True  # `compile` covers the loss too
    gathers_logits: bool = False  # under tensor parallelism, on every rank
    keeps_logits: bool = False  # the training loop holds them through the backward pass
    copies_logits: bool = False  # an in-place or fused loss is handed an fp32 copy of its own
    vocab_multiple: int = 1  # the vocabulary is padded to this, times tp

    # Gradients and the optimizer
    optimizer_impl: OptimizerImpl = "foreach"
    sgd_momentum: bool = True
    fp32_gradients: bool = False  # 16-bit weights accumulate their gradients in fp32
    fp32_reduce: bool = False
    accumulates_in_place: bool = False  # a matrix's gradient is added straight into its buffer
    unsharded_accumulation: bool = False

    # Distribution
    overlap: bool = True
    copies_to_buckets: bool = True  # torch's DistributedDataParallel reduces the gradients
    # ZeRO-1 reduces after the backward pass, and gathers each tensor by itself through flat copies.
    syncs_by_tensor: bool = False
    stages_by_cost: bool = False  # the head counts when layers are dealt to pipeline stages
    frees_stage_outputs: bool = False  # once they are sent (Megatron's deallocate_output_tensor)
    buffers_micro_batches: bool = False  # each has receive buffers (torch's pipelining/stage.py)
    sets_host_threads: bool = False  # an update on the host gets several, under torchrun too
    wraps_adapters: bool = False  # FSDP1 makes a unit of each, as peft's policy has it
    ends_in_root: bool = True  # FSDP gathers the embeddings and the head as one unit
    sizes_buckets_to_model: bool = False  # DeepSpeed's "auto"
    static_graph: bool = False  # a compiler fuses the loss, plans memory and casts weights once


_LIKE_MEGATRON = Habits(
    attention="flash",
    engine="megatron",
    sharded_engine="deepspeed",
    full_precision="master",
    adapter_precision="master",
    parallel_linears=True,
    grouped_experts=True,
    regathers_inputs=True,
    loss_style="in-place",
    optimizer_impl="fused",
    fp32_gradients=True,
    fp32_reduce=True,
)
FRAMEWORKS: dict[Framework, Habits] = {
    # modeling_llama.py, loss/loss_utils.py and trainer.py; peft's autocast_adapter_dtype.
    # The Trainer accumulates under accelerate's no_sync.
    "transformers": Habits(
        other_names="hf huggingface hugging-face trainer trl axolotl llama-factory llamafactory "
        "peft accelerate ms-swift swift verl",
        sharded_engine="deepspeed",
        always_autocast=True,
        norm="early-cast",
        writes_out_softcap=True,
        transformers_models=True,
        grouped_experts=True,
        gathers_logits=True,
        fp32_adapters=True,
        loss_style="upcast",
        chunk_style="discarded",
        copies_logits=True,
        sgd_momentum=False,
        unsharded_accumulation=True,
        wraps_adapters=True,
        sizes_buckets_to_model=True,
    ),
    "pytorch": Habits(other_names="torch lightning pytorch-lightning timm", stops_early=True),
    # modules/{rms_norm,attention}.py, modules/loss/ce_chunked_output_loss.py,
    # models/gemma2/_attention.py and training/activations.py.
    "torchtune": Habits(
        loss="chunked",
        zero=3,
        full_precision="pure",
        stops_early=True,
        sets_host_threads=True,
        norm="late-cast",
        repeats_kv=True,
        writes_out_softcap=True,
        selective="layers",
        unpacks_in_python=True,
        loss_style="upcast",
        chunk_style="saved",
        optimizer_impl="fused",
    ),
    # parallelize_llama.py: apply_ac, apply_compile and apply_fsdp.
    "torchtitan": Habits(
        zero=3,
        stops_early=True,
        repeats_kv=True,
        grouped_experts=True,
        mixer_kernels=True,
        selective="ops",
        loss_style="upcast",
        compiles_loss=False,
        optimizer_impl="fused",
        fp32_reduce=True,
        buffers_micro_batches=True,
        ends_in_root=False,
    ),
    # model.py, finetune/{full,lora}.py and chunked_cross_entropy in utils.py; Fabric's precision
    # plugins. Only pretrain.py asks for the fused optimizer.
    "litgpt": Habits(
        zero=3,
        sharded_engine="fsdp1",
        stops_early=True,
        tf32=True,
        norm="late-cast",
        repeats_kv=True,
        copies_heads=True,
        writes_out_softcap=True,
        unties_head=True,
        quantises_head=True,
        slices_loss=True,
        loss_style="upcast",
        chunk_style="saved",
        compiles_loss=False,
        keeps_logits=True,
        unsharded_accumulation=True,
    ),
    "megatron": replace(
        _LIKE_MEGATRON,
        other_names="megatron-lm megatron-core megatron-bridge megatron-deepspeed nemo",
        fused_softmax=True,
        vendor_attention=True,
        mixer_kernels=True,
        fused_kernels=True,
        vocab_multiple=128,
        accumulates_in_place=True,
        overlap=False,
        copies_to_buckets=False,
        frees_stage_outputs=True,
    ),
    # models/{llama,base}.py, optim/{gradient_accumulator,zero}.py, tensor_parallel/functional.py.
    "nanotron": replace(
        _LIKE_MEGATRON,
        copies_qkv=True,
        copies_logits=True,
        syncs_by_tensor=True,
        stages_by_cost=True,
    ),
    "composer": Habits(
        other_names="llm-foundry mosaicml",
        sharded_engine="fsdp1",
        compiles_loss=False,
        keeps_logits=True,
        optimizer_impl="for-loop",
    ),
    "oneflow": Habits(
        other_names="libai",
        sharded_engine="ddp",
        fused_softmax=True,
        tf32=True,
        fused_kernels=True,
        grouped_experts=True,
        vocab_multiple=128,
        optimizer_impl="fused",
        copies_to_buckets=False,
        frees_stage_outputs=True,
        static_graph=True,
    ),
    "other": Habits(
        sharded_engine="deepspeed", optimizer_impl="fused", fused_kernels=True, loss_style="upcast"
    ),
}
# It patches transformers' models: models/llama.py, and kernels/{fast_lora,rms_layernorm}.py.
FRAMEWORKS["unsloth"] = replace(
    FRAMEWORKS["transformers"],
    other_names="",
    attention="flash",
    loss="chunked",
    recompute="full",
    full_precision="pure",
    norm="fused",
    fused_kernels=True,
    mixer_kernels=True,
    fused_adapters=True,
    offloads_checkpoints=True,
    shares_with_vllm=True,
)
_BY_NAME = {
    word: name
    for name, habits in FRAMEWORKS.items()
    for word in (name, *habits.other_names.split())
}


def find_framework(name: str) -> tuple[Framework, str | None]:
    """The framework, and a warning if the name is unknown."""
    known = _BY_NAME.get(name) or _BY_NAME.get(spelled(name))
    if known:
        return known, None
    return "other", (
        f"framework {shown(name)} is unknown and is treated as `other`. "
        f"Known: {', '.join(FRAMEWORKS)}."
    )


def engine_for(framework: Framework, zero: int, precision: str, offload: bool) -> Engine:
    """The engine that people use for this ZeRO stage and precision."""
    habits = FRAMEWORKS[framework]
    if habits.sharded_engine == "deepspeed" and habits.engine == "ddp":
        # DeepSpeed always keeps master weights, so a job that says otherwise isn't using it.
        if precision.endswith(("-amp", "-pure")):
            return "fsdp1" if zero >= 2 else "ddp"
        if zero or offload or precision.endswith("-master"):
            return "deepspeed"
    return habits.sharded_engine if zero >= 2 else habits.engine


def settle_precision(
    dtype: str, framework: Framework, engine: Engine, method: str, load_dtype: str | None
) -> str:
    """What a plain `bf16` or `fp16` means."""
    habits = FRAMEWORKS[framework]
    kind = habits.full_precision if method == "full" else habits.adapter_precision
    if engine in ("deepspeed", "megatron"):
        kind = "master"
    elif load_dtype == "fp32" and method != "qlora":
        kind = "amp"
    elif load_dtype == "bf16" and not (framework == "transformers" and engine.startswith("fsdp")):
        kind = "pure"  # under FSDP, accelerate upcasts the trained weights to fp32 again
    return f"{dtype}-{kind}"
