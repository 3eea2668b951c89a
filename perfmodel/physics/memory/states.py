"""Model states: weights, gradients and the optimizer's (Rajbhandari et al. 2020, section 3.1)."""

from msgspec import Struct

from perfmodel.physics.choices import FP32, HALF, Choices, is_fsdp
from perfmodel.physics.optimizers import OPTIMIZERS
from perfmodel.physics.weights import Weights
from perfmodel.spec.job import DTYPE_BYTES, Job
from perfmodel.spec.settled import settled_of


class Sizes(Struct, frozen=True, kw_only=True, gc=False):
    """Bytes of one parameter at rest."""

    trained: int
    adapter: int
    frozen: int
    master: int  # 0 without an fp32 copy
    gradient: int  # 0: as the parameter itself


def sizes_of(job: Job, choices: Choices) -> Sizes:
    training, stored, gradient = job.training, choices.stored, choices.gradient
    loaded_as_used = (
        training.quantization
        or training.precision.endswith("-master")
        or training.load_dtype in ("bf16", "fp16")
    )
    halved = training.half_states and job.parallel.engine == "deepspeed"
    return Sizes(
        trained=choices.weight if training.quantization and not is_fsdp(job) else stored,
        adapter=DTYPE_BYTES[settled_of(job).adapter_dtype],
        frozen=choices.weight if loaded_as_used else stored,
        master=(HALF if halved else FP32) * choices.master_weights,
        gradient=gradient if gradient > stored or training.grad_dtype else 0,
    )


def learned_bytes(weights: Weights, sizes: Sizes) -> float:
    return weights.trained * sizes.trained + weights.adapters * sizes.adapter


def weight_bytes(weights: Weights, sizes: Sizes) -> float:
    return weights.frozen * sizes.frozen + weights.packed + learned_bytes(weights, sizes)


def gradient_bytes(weights: Weights, sizes: Sizes) -> float:
    return weights.learned * sizes.gradient or learned_bytes(weights, sizes)


def stepped_bytes(weights: Weights, sizes: Sizes) -> float:
    """The tensors that the optimizer updates: the master weights, if there are any."""
    return weights.learned * sizes.master or learned_bytes(weights, sizes)


def optimizer_bytes(
    job: Job, choices: Choices, weights: Weights, ends: Weights, sizes: Sizes
) -> float:
    """`ends` are the part of the weights that is outside the layers."""
    optimizer = OPTIMIZERS[job.training.optimizer]
    if optimizer.factored:
        return 2 * FP32 * weights.learned / job.model.hidden
    if optimizer.optional_momentum and not choices.habits.sgd_momentum:
        return 0.0
    if optimizer.newton_steps:
        return stepped_bytes(weights, sizes) + (optimizer.moments - 1) * stepped_bytes(ends, sizes)
    moment = optimizer.moment_size * weights.learned or stepped_bytes(weights, sizes)
    return optimizer.moments * moment


def wide_table_bytes(job: Job, table: Weights) -> float:
    """The Trainer has bitsandbytes keep the embeddings' moments in 32 bits (`create_optimizer`)."""
    if not job.training.optimizer.endswith("-8bit"):
        return 0.0
    optimizer = OPTIMIZERS[job.training.optimizer]
    return optimizer.moments * (FP32 - optimizer.moment_size) * table.trained


def optimizer_temporaries(
    job: Job, choices: Choices, stepped: float, largest: float, size: float
) -> float:
    """`stepped` is the bytes of one call's tensors, and `largest` the count of the largest one."""
    optimizer = OPTIMIZERS[job.training.optimizer]
    if optimizer.factored and choices.habits.transformers_models:
        # transformers' Adafactor works in fp32, and widens a 16-bit tensor and its gradient first.
        return largest * FP32 * (4 if size == HALF else 2)
    update = optimizer.update_with(choices.optimizer_impl)
    if update.all_at_once and job.training.optimizer_in_backward:  # it is given one tensor
        update = optimizer.update
    return update.all_at_once * stepped + update.one_at_a_time * largest * size
