"""The generation section of a GRPO job: its defaults, and its lengths beside `seq_len`."""

from typing import Any

from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.job import Generation
from perfmodel.spec.layout import refusal
from perfmodel.spec.model import Model

_OF_VLLM = {"colocated": True, "sleep": False, "memory_fraction": 0.3, "tp": 1}  # TRL's defaults
_SAMPLES_PER_PROMPT = 8
_DECODERS = ("llama", "gpt")


def resolve_generation(
    model: Model,
    gpus: int,
    training: dict[str, Any],
    section: dict[str, Any],
    assumptions: list[str],
    warnings: list[str],
) -> Generation | None:
    """From checked values. It gives `training` its objective and its length, where those follow."""
    if section and "objective" not in training:
        training["objective"] = "grpo"
        assumptions.append("training.objective: grpo")
    if training.get("objective") != "grpo":
        if section:
            warnings.append("generation has no effect unless training.objective is grpo.")
        return None
    if model.family not in _DECODERS:
        raise InvalidJob(
            f"training.objective is grpo, but a {model.family} model is no decoder. Change one.",
            "training.objective",
        )
    engine = "vllm" if section.keys() & _OF_VLLM else "transformers"
    uses_vllm = section.get("engine", engine) == "vllm"
    defaults = {"engine": engine, **_OF_VLLM, "samples_per_prompt": _SAMPLES_PER_PROMPT}
    for key, value in (defaults | _lengths(training, section, warnings)).items():
        if key not in section and (uses_vllm or key not in _OF_VLLM):
            assumptions.append(f"generation.{key}: {str(value).lower()}")
        section.setdefault(key, value)
    generation = Generation(**section)
    training.setdefault("seq_len", generation.prompt_len + generation.completion_len)
    if uses_vllm:
        _check_split(model, gpus, generation)
    return generation


def _lengths(
    training: dict[str, Any], section: dict[str, Any], warnings: list[str]
) -> dict[str, int]:
    """Those of the prompt and the completion that follow from the others."""
    whole, prompt, completion = (
        training.get("seq_len"),
        *map(section.get, ("prompt_len", "completion_len")),
    )
    if whole is None:
        if not (prompt and completion):
            missing = "completion_len" if prompt else "prompt_len"
            raise InvalidJob(
                f"generation.{missing} is missing. Give the tokens of the longest "
                f"{missing.removesuffix('_len')}, for example with --set generation.{missing}=512.",
                f"generation.{missing}",
            )
        return {}
    if prompt and completion and prompt + completion > whole:
        share = max(whole * prompt // (prompt + completion), 1)
        section |= {"prompt_len": share, "completion_len": max(whole - share, 1)}
        warnings.append(
            f"training.seq_len ({whole}) is a prompt and its completion together, so these are "
            f"cut to {section['prompt_len']} and {section['completion_len']} tokens."
        )
    elif max(prompt or 0, completion or 0) >= whole:
        raise InvalidJob(
            f"training.seq_len is {whole}, but it counts a prompt and its completion together, and "
            f"one of them alone has {prompt or completion} tokens. Raise it.",
            "training.seq_len",
        )
    completion = completion or max(whole - (prompt or whole // 2), 1)
    return {"prompt_len": max(whole - completion, 1), "completion_len": completion}


def _check_split(model: Model, gpus: int, generation: Generation) -> None:
    def works(tp: int) -> bool:
        return model.heads % tp == 0 and not (generation.colocated and gpus % tp)

    if not works(generation.tp):
        reason = f"the model's {model.heads} heads don't divide by it"
        if model.heads % generation.tp == 0:
            reason = f"hardware.gpus ({gpus}) doesn't divide by it"
        raise refusal("generation.tp", generation.tp, reason, works)
