"""What a job can leave open: fields on which stacks, or a framework's versions, differ.

Each choice has two cases: the framework's habit, and the other. The chances are beliefs from
reading the frameworks' source. None is fitted, and a user's runs reweigh them.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from perfmodel.physics.choices import is_fsdp
from perfmodel.spec.families import STRUCTURES
from perfmodel.spec.job import Framework, Job
from perfmodel.spec.settled import settled_of


class OpenChoice(Struct, frozen=True, kw_only=True):
    field: str
    question: str
    cases: Mapping[Any, str]  # two values of the field, each with what it means
    chances: Mapping[Framework, float]  # of the case that is not the framework's habit
    applies: Callable[[Job], Any]  # false where it cannot move the job
    timed: bool = True  # false where it hardly moves the step time
    # Choices about the logits multiply each other. This is the case that takes more of them.
    more_logits: Any = None


class Open(NamedTuple):
    """A choice that a job leaves open."""

    place: int  # in `OPEN_CHOICES`
    habit: Any
    other: Any
    chance: float  # of the other

    def value(self, is_flipped: bool) -> Any:
        return self.other if is_flipped else self.habit


def _has_logits(job: Job, loss: str) -> bool:
    training = job.training
    return training.loss == loss and training.objective != "classification" and job.model.vocab > 0


def _has_own_adamw(job: Job) -> bool:
    """DeepSpeed and Megatron bring theirs, and adapters are too small for it to matter."""
    own = job.parallel.engine not in ("deepspeed", "megatron")
    return own and job.training.optimizer == "adamw" and job.training.method == "full"


def _uses_bitsandbytes(job: Job) -> bool:
    return job.training.quantization in ("nf4", "int8")


OPEN_CHOICES = (
    OpenChoice(
        field="training.fused_norm",
        question="Is RMSNorm one kernel?",
        cases={True: "the norms are fused", False: "the norms are written out in fp32"},
        chances={"other": 0.5, "pytorch": 0.4},
        applies=lambda job: (
            job.model.norm == "rms"
            and job.training.fused_kernels is None
            and not job.training.compile
        ),
    ),
    OpenChoice(
        field="training.fused_kernels",
        question="Do the activation and the rotary positions have fused kernels?",
        cases={True: "the kernels are fused", False: "each operator runs by itself"},
        chances={"other": 0.5, "pytorch": 0.15},
        applies=lambda job: not job.training.compile,
    ),
    OpenChoice(
        field="training.loss_style",
        question="Does the loss copy the logits to fp32?",
        cases={"upcast": "the logits are copied to fp32", "plain": "the logits are not copied"},
        chances={"other": 0.4, "pytorch": 0.4},
        applies=lambda job: _has_logits(job, "standard") and STRUCTURES[job.model.family].causal,
        timed=False,
        more_logits="upcast",
    ),
    OpenChoice(
        field="training.chunk_style",
        question="Does the chunked loss keep each chunk's softmax?",
        cases={"recomputed": "each chunk is made again", "saved": "each chunk's softmax is kept"},
        chances={"other": 0.3, "pytorch": 0.3},
        applies=lambda job: _has_logits(job, "chunked"),
        timed=False,
        more_logits="saved",
    ),
    OpenChoice(
        field="training.copies_logits",
        question="Does the model widen the logits to fp32 before the fused loss?",
        cases={True: "the loss gets the logits in fp32", False: "the logits stay in 16 bits"},
        chances={"transformers": 0.3, "other": 0.4, "pytorch": 0.3},
        applies=lambda job: _has_logits(job, "fused"),
        timed=False,
        more_logits=True,
    ),
    OpenChoice(
        field="training.compile_loss",
        question="Does torch.compile cover the loss, or only the layers?",
        cases={True: "the loss is compiled", False: "only the layers are compiled"},
        chances=dict.fromkeys(("transformers", "pytorch", "torchtitan", "composer", "other"), 0.4),
        applies=lambda job: job.training.compile and _has_logits(job, "standard"),
        more_logits=False,
    ),
    OpenChoice(
        field="parallel.split_logits",
        question="Do the logits stay split over the tensor-parallel ranks?",
        cases={True: "the logits stay split", False: "every rank gathers the logits"},
        chances={"other": 0.4, "pytorch": 0.4},
        applies=lambda job: job.parallel.tp > 1 and job.model.vocab,
        more_logits=False,
    ),
    OpenChoice(
        field="training.selective",
        question="What does selective recomputation run again?",
        cases={"attention": "only attention is recomputed", "ops": "most operators are recomputed"},
        chances={"other": 0.3, "pytorch": 0.3},
        applies=lambda job: (
            job.training.recompute == "selective" and not job.training.recompute_modules
        ),
    ),
    OpenChoice(
        field="parallel.unsharded_accumulation",
        question="Does FSDP keep whole gradients while it accumulates? Under the Trainer it does, "
        "unless sync_each_batch is set or FSDP2 runs with accelerate before 1.11.",
        cases={False: "gradients are sharded", True: "gradients stay whole"},
        chances={"transformers": 0.35, "pytorch": 0.3, "other": 0.3},
        applies=lambda job: is_fsdp(job) and job.training.grad_accum > 1 and job.parallel.dp > 1,
    ),
    OpenChoice(
        field="training.optimizer_impl",
        question="Is AdamW fused? The Trainer's is from torch 2.8 on.",
        cases={"fused": "AdamW is fused", "foreach": "AdamW makes temporaries"},
        chances={"transformers": 0.5, "pytorch": 0.4, "other": 0.4},
        applies=_has_own_adamw,
        timed=False,
    ),
    OpenChoice(
        field="training.grad_dtype",
        question="In which type do gradients accumulate?",
        cases={"bf16": "gradients are in 16 bits", "fp32": "gradients are in fp32"},
        chances={"other": 0.4},
        applies=lambda job: (
            job.training.precision in ("bf16-master", "fp8", "fp4")
            and job.training.method == "full"
        ),
        timed=False,
    ),
    OpenChoice(
        field="training.adapter_dtype",
        question="Are the adapters in fp32, as peft keeps them?",
        cases={"bf16": "the adapters are in 16 bits", "fp32": "the adapters are in fp32"},
        chances={"other": 0.4, "pytorch": 0.3},
        applies=lambda job: job.training.method != "full" and job.training.precision == "bf16-pure",
    ),
    OpenChoice(
        field="training.upcast_frozen",
        question="Does the script call prepare_model_for_kbit_training, which widens layers?",
        cases={True: "unquantised layers are in fp32", False: "unquantised layers stay in 16 bits"},
        chances={"transformers": 0.35, "pytorch": 0.3, "other": 0.3},
        applies=lambda job: _uses_bitsandbytes(job) and job.parallel.engine == "ddp",
        timed=False,
    ),
    OpenChoice(
        field="training.grouped_experts",
        question="Does one kernel run all experts? It does from transformers 5 on.",
        cases={True: "the experts are grouped", False: "a loop runs the experts"},
        chances={"transformers": 0.15, "pytorch": 0.5, "other": 0.5},
        applies=lambda job: job.model.experts and job.parallel.ep == 1,
    ),
    OpenChoice(
        field="training.quantize_experts",
        question="Are the experts quantised? transformers 5 leaves them in 16 bits unless the "
        "trainer sees to it, as axolotl's quantize_moe_experts does.",
        cases={True: "the experts are quantised", False: "the experts stay in 16 bits"},
        chances={"transformers": 0.5},
        applies=lambda job: (
            job.model.experts and _uses_bitsandbytes(job) and settled_of(job).grouped_experts
        ),
    ),
    OpenChoice(
        field="parallel.dispatcher",
        question="How do tokens reach their experts?",
        cases={"all-to-all": "tokens go all-to-all", "all-gather": "every rank gathers all tokens"},
        chances={"megatron": 0.3, "other": 0.2},
        applies=lambda job: job.parallel.ep > 1,
    ),
    OpenChoice(
        field="training.mixer_kernels",
        question="Is flash-linear-attention or mamba_ssm installed for the hybrid layers?",
        cases={True: "their kernels are installed", False: "PyTorch's fallback runs"},
        chances=dict.fromkeys(("transformers", "pytorch", "other"), 0.5),
        applies=lambda job: job.model.mixer,
    ),
    OpenChoice(
        field="parallel.overlap",
        question="Does the gradients' traffic run beside the backward pass?",
        cases={True: "the traffic is overlapped", False: "the traffic is not overlapped"},
        chances={"other": 0.3},
        applies=lambda job: job.parallel.dp > 1,
    ),
)
_PATHS = [choice.field.split(".") for choice in OPEN_CHOICES]


def left_open(job: Job) -> list[Open]:
    """On a CPU nothing is: only the worker's own code has been modelled there."""
    if job.hardware.gpu == "cpu":
        return []
    found = []
    for place in _unsettled_by(job.framework):
        choice, (section, key) = OPEN_CHOICES[place], _PATHS[place]
        if getattr(getattr(job, section), key) is None and choice.applies(job):
            first, second = choice.cases
            habit = getattr(settled_of(job), key)
            other = first if habit == second else second
            found.append(Open(place, habit, other, choice.chances[job.framework]))
    return found


def turned(values: Mapping[int, Any], place: int, value: Any) -> dict[int, Any]:
    """The values with one changed. Since effects are added up, a choice that takes more logits is
    tried with the earlier ones of its kind at their most."""
    new = {**values, place: value}
    if value == OPEN_CHOICES[place].more_logits:
        most = {each: OPEN_CHOICES[each].more_logits for each in values if each < place}
        new |= {each: value for each, value in most.items() if value is not None}
    return new


def with_values(job: Job, values: Mapping[int, Any]) -> Job:
    """The job with some choices set, by their places."""
    sections: dict[str, dict[str, Any]] = {}
    for place, value in values.items():
        section, key = _PATHS[place]
        sections.setdefault(section, {})[key] = value
    changed = {name: replace(getattr(job, name), **new) for name, new in sections.items()}
    return replace(job, **changed)


@lru_cache
def _unsettled_by(framework: Framework) -> list[int]:
    return [place for place, choice in enumerate(OPEN_CHOICES) if framework in choice.chances]
