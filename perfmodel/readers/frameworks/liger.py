"""The models that Liger's kernels patch. Any other is left as it is, without an error."""

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.frameworks.trainer import LIGER
from perfmodel.spec.draft import Draft
from perfmodel.spec.model import Model

# By model_type: MODEL_TYPE_TO_APPLY_LIGER_FN of Liger 0.8.7, and LLaMA-Factory's liger_kernel.py.
_IN_BOTH = """gemma gemma2 gemma3 glm4 glm4v gpt_oss granite llama llava mistral mixtral mllama
olmo2 paligemma phi3 qwen2 qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe"""
IN_LLAMA_FACTORY = f"{_IN_BOTH} glm"
IN_LIGER = f"""{_IN_BOTH} deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma4 glm4v_moe
hunyuan_v1_dense hunyuan_v1_moe internvl llama4 ministral muse_glimmer nemotron olmo3 pixtral
qwen3_vl qwen3_vl_moe smollm3 smolvlm"""
_WITH_A_TOWER = {"qwen3": "qwen3_vl", "qwen3_moe": "qwen3_vl_moe", "mistral": "mistral3"}


def kind_of(model: Model) -> str:
    """A model that is given by its shape alone is taken to be listed."""
    kind = (model.architecture or "llama").partition("_text")[0]
    return _WITH_A_TOWER.get(kind, kind) if model.vision else kind


def patches(model: Model, listed: str = IN_LIGER) -> bool:
    return kind_of(model) in listed.split()


def settle_trainers(config: ConfigKeys, draft: Draft, model: Model) -> None:
    """The Trainer's switch. Liger's losses for pairs and GRPO are TRL's to call, for any model."""
    if draft.fields.get("training.objective", "lm") == "lm" and not patches(model):
        take_back(config, draft, *LIGER)


def take_back(config: ConfigKeys, draft: Draft, *keys: str) -> None:
    """Undo what these keys asked of Liger, for a model that is skipped."""
    plain = {"training.loss": "standard", "training.fused_kernels": False}
    asked = {name: at.key for name, at in draft.origins.items() if name in plain and at.key in keys}
    for name in asked:
        draft.fields[name] = plain[name]
    for key in dict.fromkeys(asked.values()):
        draft.warnings.append(f"{key} has no effect: {config.title} skips it for this model.")
