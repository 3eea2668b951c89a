"""From what a user wrote to a valid job: values checked, defaults filled in and listed."""

from collections.abc import Mapping
from typing import Any

from perfmodel.spec.draft import Draft, Resolved
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.families import total_layers
from perfmodel.spec.fields import FIELDS, SECTIONS, coerce, flatten
from perfmodel.spec.frameworks import FRAMEWORKS, engine_for, find_framework, settle_precision
from perfmodel.spec.gpu import Gpu
from perfmodel.spec.gpus import find_gpu, gpu_of
from perfmodel.spec.job import JOB_VERSION, Framework, Hardware, Job, Parallel, Training
from perfmodel.spec.layout import check_layout, check_model_split, refusal
from perfmodel.spec.model import IMAGE_FAMILIES, Model, image_tokens
from perfmodel.spec.resolve_generation import resolve_generation
from perfmodel.spec.resolve_model import resolve_model
from perfmodel.spec.site import GPU, Site, notes_on, read_site
from perfmodel.spec.spellings import PLAIN_PRECISIONS

Section = dict[str, Any]

GPUS_PER_NODE = 8
ADAPTER_KEYS = ("lora_rank", "lora_targets", "lora_dropout", "adapter_dtype", "saved_modules")
_DESCRIPTION = ("memory_gib", "tflops", "bandwidth_gbs")  # enough for a GPU that we lack
_OFFLOADS_FROM = {"activations": 0, "optimizer": 1, "params": 3}  # DeepSpeed's least ZeRO stage
_USUAL_IMAGE_TOKENS = 1024  # about a million pixels, for a tower that takes any size
_USUAL_OFFLOAD_STAGE = 2  # ZeRO-Offload


def _defaults(section: str, **values: object) -> list[tuple[str, object, str]]:
    """Each default with its line under `assumptions`."""
    return [
        (key, value, f"{section}.{key}: {'none' if value == () else str(value).lower()}")
        for key, value in values.items()
    ]


_TRAINING = {
    framework: _defaults(
        "training",
        micro_batch=1,
        optimizer="adamw",
        method="full",
        recompute=habits.recompute,
        attention=habits.attention,
        loss=habits.loss,
        objective="lm",
        compile=False,
        offload=(),
    )
    for framework, habits in FRAMEWORKS.items()
}
_ADAPTERS = _defaults("training", lora_rank=16, lora_targets="all-linear")
_QUANTISED = _defaults("training", quantization="nf4")
_IMAGES = _defaults("training", objective="classification")
_SPLITS = _defaults("parallel", tp=1, pp=1, cp=1, ep=1, sp=False, chunks=1)


def resolve(mapping: Mapping[str, Any]) -> Job:
    """The job that a mapping in the job file's form describes."""
    return resolve_fields(flatten(mapping)).job


def resolve_draft(draft: Draft) -> Resolved:
    """As `resolve`, with the draft's notes kept, and errors that name the user's file and key."""
    try:
        resolved = resolve_fields(draft.fields)
    except InvalidJob as error:
        raise _placed(error, draft) from None
    return Resolved(
        resolved.job,
        (*draft.assumptions, *resolved.assumptions),
        (*draft.warnings, *resolved.warnings),
        (*draft.unmodelled, *resolved.unmodelled),
        tuple(draft.unchecked),
        tuple(draft.effects.items()),
    )


def empty_sections() -> dict[str, Section]:
    """The top of the job is the one without a name."""
    return {name: {} for name in ("", *SECTIONS)}


def resolve_fields(fields: Mapping[str, Any]) -> Resolved:
    sections = empty_sections()
    for name, value in fields.items():
        if value is not None:
            checked = coerce(name, value)
            field = FIELDS[name]
            sections[field.section][field.key] = checked
    top, training = sections[""], sections["training"]
    if top.get("version", JOB_VERSION) != JOB_VERSION:
        raise InvalidJob(
            f"version is {top['version']}, and this perfmodel reads version {JOB_VERSION}. "
            "Upgrade perfmodel.",
            "version",
        )
    framework, warning = find_framework(top.get("framework", "transformers"))
    model, assumed, approximations = resolve_model(
        tuple(sections["model"].items()), training.get("seq_len", 0), framework
    )
    assumptions, warnings = list(assumed), [warning] if warning else []
    if "framework" not in top:
        assumptions.append("framework: transformers")
    job = complete(
        model,
        framework,
        sections["hardware"],
        training,
        sections["parallel"],
        sections["generation"],
        assumptions,
        warnings,
    )
    return Resolved(job, tuple(assumptions), tuple(warnings), approximations)


def complete(
    model: Model,
    framework: Framework,
    hardware: Section,
    training: Section,
    parallel: Section,
    generation: Section,
    assumptions: list[str],
    warnings: list[str],
) -> Job:
    """Fill in sections of checked values, in place, and add to the notes."""
    _fill(parallel, _SPLITS, assumptions)
    if model.family != "swin":  # its heads differ from stage to stage, and only its MLPs are split
        check_model_split(model.heads, model.kv_heads, parallel["tp"], hardware.get("gpus"))
    _count_gpus(hardware, parallel, assumptions)
    machine = _hardware(hardware, assumptions, warnings)
    rollout = resolve_generation(model, machine.gpus, training, generation, assumptions, warnings)
    _lengths(model, training, assumptions, warnings)
    _method(training, assumptions, warnings)
    _images(model, training, assumptions)
    _layers(model, training, warnings)
    _fill(training, _TRAINING[framework], assumptions)
    _batch(training, parallel["dp"], assumptions)
    _engine_and_precision(framework, gpu_of(machine), training, parallel, assumptions, warnings)
    parallel["sp"] = parallel["sp"] and parallel["tp"] > 1
    if parallel["pp"] == 1 and parallel["chunks"] > 1:
        warnings.append("parallel.chunks has no effect without a pipeline.")
        parallel["chunks"] = 1
    if parallel["pp"] == 1 and parallel.pop("stage_layers", None):
        warnings.append("parallel.stage_layers has no effect without a pipeline.")
    job = Job(
        model=model,
        hardware=machine,
        framework=framework,
        training=Training(**training),
        parallel=Parallel(**parallel),
        generation=rollout,
    )
    check_layout(job)
    return job


def _placed(error: InvalidJob, draft: Draft) -> InvalidJob:
    origin = draft.origins.get(error.field or "")
    where = origin.file if origin else draft.name
    message = str(error)
    if origin and error.field and origin.key not in (error.field, "model"):
        if message.startswith(f"{error.field} "):
            message = f"{origin.key} ({error.field}){message[len(error.field) :]}"
        else:
            message = f"{origin.key}: {message}"
    return InvalidJob(f"{where}: {message}" if where else message, error.field)


def _fill(section: Section, defaults: list[tuple[str, object, str]], notes: list[str]) -> None:
    for key, value, note in defaults:
        if key not in section:
            section[key] = value
            notes.append(note)


def _count_gpus(hardware: Section, parallel: Section, assumptions: list[str]) -> None:
    replica = parallel["tp"] * parallel["pp"] * parallel["cp"]
    if "gpus" not in hardware:
        count = replica * parallel.get("dp", 1)
        if "dp" not in parallel and hardware.get("nodes", 1) > 1:
            count = hardware["nodes"] * GPUS_PER_NODE
        hardware["gpus"] = coerce("hardware.gpus", count)
        assumptions.append(f"hardware.gpus: {count}")
    gpus = hardware["gpus"]
    if gpus % replica:
        key = next(key for key in ("cp", "pp", "tp") if parallel[key] > 1)
        key = next((key for key in ("tp", "pp", "cp") if gpus % parallel[key]), key)
        others = replica // parallel[key]
        reason = f"hardware.gpus ({gpus}) doesn't divide by tp × pp × cp = {replica}"
        raise refusal(
            f"parallel.{key}", parallel[key], reason, lambda n: gpus % (n * others) == 0, replica
        )
    dp = gpus // replica
    if parallel.setdefault("dp", dp) != dp:
        raise InvalidJob(
            f"parallel.dp is {parallel['dp']}, but dp × tp × pp × cp must be hardware.gpus "
            f"({gpus}). Write {dp}, or leave it out.",
            "parallel.dp",
        )
    if "nodes" not in hardware:
        hardware["nodes"] = -(-gpus // GPUS_PER_NODE)
        assumptions.append(f"hardware.nodes: {hardware['nodes']}")
    elif gpus % hardware["nodes"] and hardware["nodes"] != -(-gpus // GPUS_PER_NODE):
        reason = f"hardware.gpus, the count over all nodes, is {gpus} and doesn't divide by it"
        raise refusal("hardware.nodes", hardware["nodes"], reason, lambda n: gpus % n == 0)


def _hardware(hardware: Section, assumptions: list[str], warnings: list[str]) -> Hardware:
    site = Site() if "gpu" in hardware else read_site()
    if GPU in site.fields:
        hardware["gpu"] = site.fields[GPU]
        assumptions += notes_on({GPU: hardware["gpu"]})
    if "gpu" not in hardware:
        raise InvalidJob(
            "hardware.gpu is missing. Say which GPU, with --gpu H100 or `hardware: {gpu: H100}`."
            + "".join(f" {warning}" for warning in site.warnings),
            "hardware.gpu",
        )
    try:
        gpu, warning = find_gpu(hardware["gpu"])
    except InvalidJob:
        if not all(key in hardware for key in _DESCRIPTION):
            raise
    else:
        hardware["gpu"] = gpu.name
        if warning and "memory_gib" not in hardware:
            warnings.append(warning)
    return Hardware(**hardware)


def _lengths(model: Model, training: Section, assumptions: list[str], warnings: list[str]) -> None:
    if model.family in IMAGE_FAMILIES:
        tokens = image_tokens(model)
        if training.get("seq_len", tokens) != tokens:
            warnings.append(
                f"training.seq_len is taken as {tokens}, the tokens of one image of "
                f"{model.image_size} pixels a side. For other images, give model.image_size."
            )
        training["seq_len"] = tokens
        _fill(training, _IMAGES, assumptions)
    elif "seq_len" not in training:
        raise InvalidJob(
            "training.seq_len is missing. Give the tokens in one sample, padding included, "
            "for example with --set training.seq_len=4096.",
            "training.seq_len",
        )
    length = training["seq_len"]
    if length > model.positions > 0 and model.family not in IMAGE_FAMILIES:
        warnings.append(
            f"training.seq_len ({length}) is longer than the model's {model.positions} positions."
        )
    if training.get("mean_seq_len", 0) > length:
        raise InvalidJob(
            f"training.mean_seq_len is {training['mean_seq_len']:g}, but the longest sample "
            f"(training.seq_len) has {length} tokens. Change one.",
            "training.mean_seq_len",
        )


def _images(model: Model, training: Section, assumptions: list[str]) -> None:
    vision, length = model.vision, training["seq_len"]
    if vision is None:
        if training.get("images"):
            raise InvalidJob(
                f"training.images is {training['images']:g}, but the model has no vision tower "
                "that perfmodel knows. Describe it under model.vision, or leave the images out.",
                "training.images",
            )
        return
    _fill(training, _defaults("training", images=int("image_tokens" in training)), assumptions)
    if not (images := training["images"]):
        return
    square = (vision.image_size // vision.patch_size) ** 2 // vision.merge
    usual = square or max(min(_USUAL_IMAGE_TOKENS, int(length // images)), 1)
    _fill(training, _defaults("training", image_tokens=usual, train_vision=True), assumptions)
    if images * training["image_tokens"] > length:
        raise InvalidJob(
            f"training.images × image_tokens is {images:g} × {training['image_tokens']}, but a "
            f"whole sample (training.seq_len) has {length} tokens. Raise it, or lower one of them.",
            "training.image_tokens",
        )


def _layers(model: Model, training: Section, warnings: list[str]) -> None:
    """Which of them are frozen, and which of their modules are recomputed."""
    frozen, layers = training.get("frozen_layers", 0), total_layers(model)
    if frozen > layers:
        raise InvalidJob(
            f"training.frozen_layers is {frozen}, but the model has only {layers}. Lower it.",
            "training.frozen_layers",
        )
    if (
        training.get("recompute_modules")
        and training.setdefault("recompute", "selective") != "selective"
    ):
        warnings.append("training.recompute_modules has no effect unless recompute is selective.")
        del training["recompute_modules"]


def _method(training: Section, assumptions: list[str], warnings: list[str]) -> None:
    method = training.get("method")
    if method is None and ("lora_rank" in training or "lora_targets" in training):
        method = "qlora" if "quantization" in training else "lora"
        assumptions.append(f"training.method: {method}")
    if "quantization" in training:
        if method == "full":
            raise InvalidJob(
                "training.quantization freezes the weights, but training.method is full. "
                "Write qlora, or leave the quantization out.",
                "training.quantization",
            )
        method = "qlora"
    if method in ("lora", "qlora"):
        training["method"] = method
        _fill(training, _ADAPTERS + _QUANTISED * (method == "qlora"), assumptions)
    elif method:
        for key in (*ADAPTER_KEYS, *["train_embeddings"] * (not training.get("frozen_layers"))):
            if training.pop(key, None):
                warnings.append(f"training.{key} has no effect, as training.method is full.")


def _batch(training: Section, dp: int, assumptions: list[str]) -> None:
    at_once = training["micro_batch"] * dp
    whole = training.get("global_batch")
    if whole is None:
        if "grad_accum" not in training:
            training["grad_accum"] = 1
            assumptions.append("training.grad_accum: 1")
        training["global_batch"] = coerce("training.global_batch", at_once * training["grad_accum"])
    elif whole % at_once:
        below = max(whole // at_once, 1) * at_once
        raise InvalidJob(
            f"training.global_batch is {whole}, but it must divide by micro_batch × dp = "
            f"{training['micro_batch']} × {dp}. Try {below} or {below + at_once}.",
            "training.global_batch",
        )
    elif "grad_accum" not in training:
        training["grad_accum"] = coerce("training.grad_accum", whole // at_once)
    elif training["grad_accum"] * at_once != whole:
        raise InvalidJob(
            f"training.global_batch is {whole}, but micro_batch × grad_accum × dp is "
            f"{training['grad_accum'] * at_once}. Leave out global_batch or grad_accum.",
            "training.global_batch",
        )


def _engine_and_precision(
    framework: Framework,
    gpu: Gpu,
    training: Section,
    parallel: Section,
    assumptions: list[str],
    warnings: list[str],
) -> None:
    precision = training.get("precision") or ("bf16" if gpu.bf16 else "fp16")
    if precision == "mxfp8":
        precision, training["fp8_scaling"] = "fp8", "mx"
    engine = parallel.get("engine")
    least = max((_OFFLOADS_FROM[kind] for kind in training["offload"]), default=0)
    if "zero" not in parallel:
        if least and (engine or engine_for(framework, 0, precision, True)) == "deepspeed":
            parallel["zero"] = max(least, _USUAL_OFFLOAD_STAGE)
        elif least == 3 and not engine:
            parallel["zero"] = 3
        elif engine:
            parallel["zero"] = 3 if engine.startswith("fsdp") else 0
        else:
            several = parallel["dp"] * parallel["cp"] > 1
            parallel["zero"] = FRAMEWORKS[framework].zero if several else 0
        assumptions.append(f"parallel.zero: {parallel['zero']}")
    if engine is None:
        engine = engine_for(framework, parallel["zero"], precision, least > 0)
        parallel["engine"] = engine
        assumptions.append(f"parallel.engine: {engine}")
    elif (
        engine == "ddp" and parallel["zero"] >= 2 and FRAMEWORKS[framework].sharded_engine != "ddp"
    ):
        raise InvalidJob(
            f"parallel.zero is {parallel['zero']}, but parallel.engine ddp shards no gradients. "
            "Use deepspeed, fsdp1 or fsdp2, or leave the engine out.",
            "parallel.zero",
        )
    if parallel["zero"] < least and (
        engine == "deepspeed" or (least == 3 and "fsdp" not in engine)
    ):
        what = "weights" if least == 3 else "optimizer"
        warnings.append(
            f"parallel.zero is {parallel['zero']}, but offloading the {what} needs stage {least}"
            f"{' or more' * (least < 3)}. Raise it, or leave it out."
        )
    if precision in PLAIN_PRECISIONS:
        precision = settle_precision(
            precision, framework, engine, training["method"], training.get("load_dtype")
        )
        assumptions.append(f"training.precision: {precision}")
    training["precision"] = precision
    lacking = {"bf1": not gpu.bf16, "fp8": not gpu.fp8_tflops, "fp4": not gpu.fp4_tflops}
    if lacking.get(precision[:3]) and gpu.vendor != "cpu":
        warnings.append(
            f"{gpu.name} has no {precision.partition('-')[0]} units: most frameworks will refuse "
            f"this job. Use {'bf16' if gpu.bf16 else 'fp16'}."
        )
