"""Hold experts, hybrids and vision towers to traces of transformers' own models.

    python -m benchmarks.trace_blocks --cache traces           # the whole grid
    python -m benchmarks.trace_blocks --cache traces --show 7  # the tensors at one job's peak

Each job is read from the config that the traced model is built from. Exits with 1 if an estimate is
more than 3% from its trace.
"""

import argparse
import json
import math
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from benchmarks.trace_grid import MIB, cached, describe, estimated_bytes, report, show
from benchmarks.traced_job import CHANNELS, auto_class, example_batch, trace_job
from perfmodel.readers.hf.config import model_fields
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve
from perfmodel.trace.result import Trace

TOLERANCE = 0.03
# A small vocabulary lets the layers set the peak.
TEXT = {
    "hidden_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 3072,
    "vocab_size": 2048,
}
ROUTED = {"num_experts_per_tok": 4, "moe_intermediate_size": 512}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
}
MAMBA = {"mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128}
TOWER = {"num_hidden_layers": 6, "hidden_size": 768, "num_attention_heads": 12}
QWEN_TOWER = {"depth": 6, "hidden_size": 768, "num_heads": 12, "out_hidden_size": 1024}
QWEN_TEXT = {
    **TEXT,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {**TEXT, **ROUTED, "num_experts": 32},
    "qwen3_5_text": {**TEXT, **LINEAR},
    "nemotron_h": {
        **{key: TEXT[key] for key in TEXT if key != "num_hidden_layers"},
        **ROUTED,
        "layers_block_type": [
            "linear_attention",
            "moe",
            "full_attention",
            "linear_attention",
            "mlp",
        ],
        "mamba_num_heads": 32,
        "n_routed_experts": 16,
        "moe_shared_expert_intermediate_size": 1024,
    },
    "lfm2": {**TEXT, "num_hidden_layers": 3, "full_attn_idxs": [1]},
    "gemma3": {
        "text_config": TEXT,
        "vision_config": {**TOWER, "image_size": 448, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 256,
    },
    "qwen2_5_vl": {
        "text_config": QWEN_TEXT,
        "vision_config": {**QWEN_TOWER, "intermediate_size": 2048, "fullatt_block_indexes": [2, 5]},
    },
    "falcon_h1": {**TEXT, **MAMBA, "mamba_d_ssm": 2048},
    "jamba": {
        **TEXT,
        **{"attn_layer_period": 3, "attn_layer_offset": 1, "num_hidden_layers": 3},
        "num_experts": 4,
    },
    "gpt_oss": {**TEXT, "intermediate_size": 1024, "num_local_experts": 16},
    "mixtral": {**TEXT, "num_local_experts": 8},
    "qwen2_moe": {**TEXT, **ROUTED, "num_experts": 16, "shared_expert_intermediate_size": 2048},
    "deepseek_v3": {
        **TEXT,
        **ROUTED,
        **{"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_key_value_heads": 8},
        **{"n_routed_experts": 32, "q_lora_rank": 384, "kv_lora_rank": 256},
    },
    "qwen3_next": {**TEXT, **LINEAR, **ROUTED, "num_experts": 16},
    "granitemoehybrid": {
        **TEXT,
        **MAMBA,
        **{key: LINEAR[key] for key in ("layer_types", "num_hidden_layers")},
        "intermediate_size": 512,
    },
    "llava": {
        "text_config": TEXT,
        "vision_config": {**TOWER, "image_size": 336, "patch_size": 14},
    },
    "qwen2_vl": {
        "text_config": QWEN_TEXT,
        "vision_config": {"depth": 6, "embed_dim": 768, "num_heads": 12, "hidden_size": 1024},
    },
    "qwen3_vl": {
        "text_config": {**QWEN_TEXT, "num_hidden_layers": 3},
        "vision_config": {
            **QWEN_TOWER,
            "intermediate_size": 3072,
            "deepstack_visual_indexes": [1, 3],
        },
    },
    "mistral3": {"text_config": TEXT, "vision_config": {**TOWER, "patch_size": 14}},
    "internvl": {"text_config": TEXT, "vision_config": {**TOWER, "intermediate_size": 3072}},
    "gemma4_text": {**TEXT, "num_hidden_layers": 4, "vocab_size_per_layer_input": 2048},
}


class Case(NamedTuple):
    config: Any
    job: Job


def grid(size: int = 100, seed: int = 0) -> list[Case]:
    """A longer grid begins with the shorter one."""
    chance, names = random.Random(seed), list(MODELS)
    return [_case(names[index % len(names)], chance) for index in range(size)]


def _case(name: str, chance: random.Random) -> Case:
    pick = chance.choice
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    settings = json.loads(json.dumps(MODELS[name]))
    settings.get("text_config", settings).update(tokens, use_cache=False)
    config = transformers.AutoConfig.for_model(name, **settings)
    model = model_fields(json.loads(config.to_json_string()), name)
    length = 128 if name == "jamba" else pick([1024, 2048])  # its fallback loops over the tokens
    training: dict[str, Any] = {
        "seq_len": length,
        "micro_batch": pick([8192, 16384]) // length,
        # torch's grouped product takes fake tensors in bf16 only.
        "precision": "bf16-pure" if "experts" in model else pick(["bf16-pure", "bf16-amp"]),
        "autocast": pick([None, None, False]),
        "attention": pick(["sdpa", "sdpa", "flash"]),
        "recompute": pick(["none", "full"]),
        "optimizer_impl": "fused",
    }
    if training["precision"] == "bf16-amp":
        del training["autocast"]
    # The stand-in for flash-attn takes no narrow values, and Pixtral would still make it a mask.
    if "kv_lora_rank" in model or name == "mistral3":
        training["attention"] = "sdpa"
    if pick([False, True]):
        training |= {"lora_rank": 16, "lora_targets": pick(["attention", "all-linear"])}
        if name in ("nemotron_h", "falcon_h1"):  # peft refuses an adapter on their mixer's output
            training["lora_targets"] = "attention"
    if "vision" in model:
        training |= {"images": 1, "train_vision": pick([True, True, False])}
        if not model["vision"].get("image_size"):  # type: ignore[attr-defined]
            training["image_tokens"] = pick([256, 576])
    return Case(config, resolve({"model": model, "hardware.gpu": "H100", "training": training}))


def traced(case: Case, cache: Path | None) -> Trace:
    def trace() -> Trace:
        batch = example_batch(case.job) | _images(case)
        with _real_grids(case):
            return trace_job(case.job, "cuda", case.config, batch)

    return cached(cache, [case.job, case.config.to_json_string()], trace)


def _images(case: Case) -> dict[str, Any]:
    vision, training = case.job.model.vision, case.job.training
    if vision is None:
        return {}
    count, patches = training.micro_batch, (training.image_tokens or 0) * vision.merge
    side = math.isqrt(patches)
    if vision.frames == 1:
        pixels = side * vision.patch_size
        batch = {"pixel_values": torch.zeros(count, CHANNELS, pixels, pixels, device="meta")}
        return batch if vision.image_size else batch | {"image_sizes": [(pixels, pixels)] * count}
    width = CHANNELS * vision.frames * vision.patch_size**2
    return {
        "pixel_values": torch.zeros(count * patches, width, device="meta"),
        "image_grid_thw": np.array([[1, side, side]] * count),
        "position_ids": torch.zeros(3, count, training.seq_len, dtype=torch.long),
    }


@contextmanager
def _real_grids(case: Case) -> Iterator[None]:
    """Qwen's towers compute their shapes from the images' grids, which fake tensors don't hold."""
    code = sys.modules[auto_class(case.job)._model_mapping[type(case.config)].__module__]

    def on_real_tensors(function: Any) -> Any:
        def run(*arguments: Any, **options: Any) -> Any:
            with unset_fake_temporarily(), _disable_current_modes():
                result = function(*tree_map_only(np.ndarray, torch.tensor, arguments), **options)
                return tree_map_only(
                    torch.Tensor, lambda x: x.numpy() if x.dtype == torch.int32 else x, result
                )

        return run

    with ExitStack() as stack:
        for helper in [each for each in vars(code) if each.startswith(("get_vision_", "get_max_"))]:
            stack.enter_context(
                mock.patch.object(code, helper, on_real_tensors(getattr(code, helper)))
            )
        if hasattr(code, "torch_compilable_check"):  # of the count of image tokens
            stack.enter_context(mock.patch.object(code, "torch_compilable_check"))
        if hasattr(code, "Qwen3VLTextModel"):  # it adds to the image tokens, picked by a mask
            add = mock.patch.object(code.Qwen3VLTextModel, "_deepstack_process", _add_to_first)
            stack.enter_context(add)
        if case.config.model_type == "mistral3":
            sizes = lambda value, **_: np.array(value).view(_Sizes)  # noqa: E731
            stack.enter_context(mock.patch("torch.as_tensor", sizes))
        yield


def _add_to_first(_: Any, hidden: Any, mask: Any, features: Any) -> Any:
    hidden = hidden.clone()
    hidden.view(-1, hidden.shape[-1])[: len(features)] += features.to(hidden.dtype)
    return hidden


class _Sizes(np.ndarray):
    def prod(self, dim: int) -> Any:  # type: ignore[override]
        return np.asarray(self).prod(axis=dim)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=list(MODELS), nargs="+", default=list(MODELS))
    parser.add_argument("--cache", type=Path, help="a folder to keep traces in")
    parser.add_argument("--show", type=int, metavar="N", help="list the live tensors of job N")
    parser.add_argument("--phase", choices=["forward", "saved", "backward", "optimizer"])
    options = parser.parse_args()
    cases = grid(options.jobs, options.seed)
    if options.show is not None:
        print(describe(cases[options.show].job))
        show(traced(cases[options.show], options.cache), options.phase)
        return 0
    errors = []
    for index, case in enumerate(cases):
        if case.config.model_type in options.only:
            trace = traced(case, options.cache)
            errors.append(estimated_bytes(case.job) / trace.peak_bytes - 1)
            peak = f"{trace.peak_bytes / MIB:8.0f} MiB {trace.peak_phase:9}"
            print(f"{index:3} {errors[-1]:+7.2%} {peak} {describe(case.job)}", flush=True)
    return report(errors, TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
