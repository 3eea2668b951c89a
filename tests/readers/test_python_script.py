import ast
import json
import random

import pytest

from perfmodel.readers.own_files import OwnFiles
from perfmodel.readers.read import load_all, read
from perfmodel.spec.errors import BadInput, InvalidJob, NotModelled
from perfmodel.spec.resolve import resolve_draft

IMPORTS = """import argparse, os, torch
from dataclasses import dataclass, field
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import *
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
"""
LOAD = 'model = AutoModelForCausalLM.from_pretrained("meta-llama/Llama-3.1-8B", dtype="bfloat16")\n'
QLORA = f"""{IMPORTS}
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="meta-llama/Llama-3.1-8B")
    parser.add_argument("-b", "--batch-size", type=int, default="2")
    parser.add_argument("--full", action="store_true")
    args = parser.parse_args()
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    options = {{"quantization_config": bits, "attn_implementation": "flash_attention_2"}}
    model = AutoModelForCausalLM.from_pretrained(args.model, **options)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if not args.full:
        model = prepare_model_for_kbit_training(model)
        model = get_peft_model(model, LoraConfig(r=2**5, target_modules="all-linear"))
    rows = load("rows").map(lambda row: tokenizer(row["text"], max_length=3 * 512))
    settings = TrainingArguments(
        "out", per_device_train_batch_size=args.batch_size, bf16=torch.cuda.is_bf16_supported(),
        gradient_accumulation_steps=16 // args.batch_size, learning_rate=schedule(),
    )
    Trainer(model, settings, train_dataset=rows).train()

if __name__ == "__main__":
    main()
"""
ARGUMENTS = """model args script launcher images max_seq_length resize data_collator dtype
peft_config model_init_kwargs modules_to_save max_completion_length max_prompt_length dest
action"""
UNSLOTH = """from unsloth import FastLanguageModel, FastVisionModel
from trl import *
model, tokenizer = FastLanguageModel.from_pretrained("{name}", {load})
model = FastLanguageModel.get_peft_model(model, {lora})
{method}Trainer(model=model, args={method}Config({args}), {more}).train()
"""


def sft(before="", args="", more="", load=LOAD):
    return f"{IMPORTS}{load}{before}\nSFTTrainer(model, args=SFTConfig({args}), {more}).train()\n"


def unsloth(name="unsloth/Qwen3-14B", load="", lora="", method="SFT", args="", more=""):
    return UNSLOTH.format(name=name, load=load, lora=lora, method=method, args=args, more=more)


def notebook(*cells):
    return {"cells": [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]}


def test_a_script_is_followed_through_main_argparse_and_dicts(saved, understood):
    draft = understood(
        saved(QLORA, "train.py"),
        **{"method": "qlora", "lora_rank": 32, "lora_targets": "all-linear", "seq_len": 1536},
        **{"micro_batch": 2, "grad_accum": 8, "attention": "flash", "recompute": "full"},
        upcast_frozen=True,
        double_quantization=False,
    )
    assert draft.unmodelled == []
    assert "the script is read as if launched with no arguments" in draft.assumptions


@pytest.mark.parametrize(
    "before",
    [
        "n = 1\nn += 2",
        "a, n = 1, 3",
        "n = {'b': 3}['b']",
        "d = dict(b=1)\nd.update(b=3)\nn = d.get('b')",
        "def f(a, b=2):\n    return a + b\nn = f(1)",
        "def f():\n    global n\n    n = 3\nn = 1\nf()",
        "@dataclass\nclass C:\n    b: int = field(default=3)\nn = C().b",
        "@dataclass\nclass C:\n    b: int = 3\n"
        "c, = HfArgumentParser(C).parse_args_into_dataclasses()\nn = c.b",
        "class C:\n    def __init__(self, b):\n        self.b = b\nn = C(3).b",
        "n = int(os.environ.get('NO_SUCH_VARIABLE', '3'))",
        "n = 3 if 'llama' in f'{\"LLAMA\"}-8b'.lower() else 1",
        "n = 3\nif rank():\n    print(n)\n    n = 3",
        "n = 3\nif broken():\n    n = 1\n    raise ValueError",
        "try:\n    n = 3\nexcept ImportError:\n    raise",
        "n = 3\ndef never():\n    global n\n    n = 9",
        'n = 3\nprint(f"{rows["a"]}")',
    ],
)
def test_a_value_reaches_its_argument(saved, understood, before):
    understood(saved(sft(before, "per_device_train_batch_size=n"), "a.py"), micro_batch=3)


@pytest.mark.parametrize(
    "before",
    [
        "n = best_batch()",
        "from settings import n",
        "n = 1\nif big():\n    n = 8",
        "n = 1\nfor _ in rounds:\n    n *= 2",
        "n = m = 1\nwhile more():\n    n = m\n    m = 2",
        "for n in (1, 2):\n    pass",
        "d = {'b': 1}\nd.update(loaded())\nn = d['b']",
        "d = {'b': 1}\nif big():\n    d['b'] = 2\nn = d['b']",
        "def f():\n    if big():\n        return 8\n    return 1\nn = f()",
        "try:\n    n = 1\n    import x\nexcept ImportError:\n    n = 2",
        "p = argparse.ArgumentParser()\np.add_argument('--n', required=True)\nn = p.parse_args().n",
        "def f():\n    return f()\nn = f()",
        "n = 9**9**9",
        "n = len('a' * 10**12)",
        "n = 1 << 10**10",
        "n = len(f'{1:>9999999999}')",
        "n = len('%9999999999d' % 1)",
        "a = [1]\n" + "a = [a, a]\n" * 80 + "n = len(str(a))",
    ],
)
def test_a_value_that_only_the_run_knows_is_asked_for(saved, understood, before):
    path = saved(sft(before, "per_device_train_batch_size=n"), "a.py")
    asked = "per_device_train_batch_size comes from .*--set training.micro_batch=.*perfmodel run"
    with pytest.raises(InvalidJob, match=asked):
        read([path])
    understood(path, overrides={"training.micro_batch": 5}, micro_batch=5)


@pytest.mark.parametrize(
    ("script", "named"),
    [
        (sft(args="packing=wanted()"), "packing (from `wanted(...)`"),
        (sft(args="per_device_train_batch_size=1, **more()"), "more arguments"),
        (sft("model = patch(model)"), "`patch(...)`"),
        (sft("for p in model.parameters():\n    p.requires_grad = False"), "freezes"),
        (sft("if fast():\n    model = torch.compile(model)"), "torch_compile"),
        (sft(more="optimizers=(make(), None)"), "optimizers"),
        (sft(more="peft_config=LoraConfig(use_dora=True)"), "use_dora"),
        (sft("SFTTrainer(model).train()"), "only the last trainer"),
        (sft("class SFTTrainer(SFTTrainer):\n    def compute_loss(s): ..."), "compute_loss"),
    ],
)
def test_a_doubt_is_named(saved, script, named):
    assert named in " ".join(read([saved(script, "a.py")]).unmodelled)


@pytest.mark.parametrize(
    "script",
    [
        sft(more="peft_config=LoraConfig()"),
        sft("model = get_peft_model(model, LoraConfig())"),
        sft("model.add_adapter(LoraConfig())"),
        sft("wrap = lambda m: get_peft_model(m, peft_config=LoraConfig())\nmodel = wrap(model)"),
        sft(load="model = 'gpt2'\n", more="peft_config=LoraConfig()"),
    ],
)
def test_adapters_are_found_with_pefts_defaults(saved, understood, script):
    understood(saved(script, "a.py"), method="lora", lora_rank=8, lora_targets="qv")


@pytest.mark.parametrize(
    "script",
    [
        sft(more="peft_config=get_peft_config(options)"),
        sft(more="peft_config=LoraConfig() if small() else None"),
        sft("if small():\n    model = get_peft_model(model, LoraConfig())"),
        sft("model = adapt(model, LoraConfig())"),
        sft("def f(m):\n if big():\n  return m\n return get_peft_model(m, LoraConfig())\nf(model)"),
        sft("config = LoraConfig()\nadapt(model, config)"),
        sft("model = PeftModel.from_pretrained(model, 'adapter', is_trainable=True)"),
        sft(load="model = build()\n"),
        sft(more="**more()"),
    ],
)
def test_adapters_in_doubt_are_never_full_training(saved, script):
    with pytest.raises(InvalidJob, match=r"--set training\.(method|lora_rank)"):
        read([saved(script, "a.py")], {"model.name": "gpt2", "training.micro_batch": 1})


def test_only_the_trained_model_counts(saved, understood):
    other = 'judge = AutoModel.from_pretrained("gpt2", load_in_8bit=True)\n'
    other += "judge.gradient_checkpointing_enable()\nmodel = torch.compile(model)"
    script = sft(other, "gradient_checkpointing=False")
    understood(saved(script, "dpo.py"), method="full", recompute="none", compile=True, layers=32)


def test_a_scripts_own_fields_count_only_where_it_uses_them(saved, understood):
    own = "class SFTConfig(SFTConfig):\n    bits: str = 'bf16'\n    optim: str = 'adafactor'"
    script = sft(own, load=LOAD.replace(")", ", device_map={'': 0})"))
    assert understood(saved(script, "a.py"), optimizer="adafactor").unmodelled == []


def test_the_trainers_class_says_the_objective(saved, understood):
    dpo = f"{IMPORTS}{LOAD}DPOTrainer(model, args=DPOConfig('sft'), max_length=512)"
    draft = understood(saved(dpo, "sft.py"), objective="dpo", seq_len=512)
    assert not any("names" in question.text for question in draft.open_questions)
    grpo = f"{IMPORTS}GRPOTrainer('qwen2.5-7b', args=GRPOConfig(max_completion_length=99))"
    understood(saved(grpo, "a.py"), objective="grpo", completion_len=99, engine="transformers")
    with pytest.raises(NotModelled, match="PPO"):
        read([saved(f"{LOAD}PPOTrainer(args=PPOConfig(), model=model)", "a.py")])


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (
            {},
            {"framework": "unsloth", "method": "qlora", "lora_rank": 16, "seq_len": 2048}
            | {"micro_batch": 4, "grad_accum": 2, "optimizer": "adamw-8bit", "loss": "chunked"},
        ),
        ({"load": "max_seq_length=4096", "args": "max_length=1024"}, {"seq_len": 4096}),
        ({"load": "max_seq_length=4096", "more": "max_seq_length=512"}, {"seq_len": 512}),
        ({"name": "unsloth/Qwen3-14B-bnb-4bit", "load": "load_in_4bit=False"}, {"method": "lora"}),
        ({"load": "load_in_8bit=True"}, {"quantization": "int8"}),
        ({"lora": "use_gradient_checkpointing=False"}, {"recompute": "none"}),
        (
            {"lora": "target_modules=['q_proj', 'lm_head']"},
            {"lora_targets": ["q"], "saved_modules": ["head"]},
        ),
        ({"method": "ORPO"}, {"objective": "dpo", "reference_free": True, "loss": "standard"}),
        (
            {
                "name": "unsloth/Qwen2.5-VL-7B-Instruct",
                "lora": "finetune_vision_layers=False",
                "more": "data_collator=UnslothVisionDataCollator(model, tokenizer, resize=280)",
            },
            {"images": 1, "image_tokens": 100, "train_vision": False},
        ),
        (
            {
                "load": "max_seq_length=1024, fast_inference=True, gpu_memory_utilization=0.6",
                "method": "GRPO",
                "args": "per_device_train_batch_size=1, num_generations=6, max_prompt_length=256, "
                "max_completion_length=longest()",
            },
            {"memory_fraction": 0.6, "sleep": False, "micro_batch": 6, "completion_len": 768},
        ),
    ],
)
def test_unsloth_has_defaults_and_rules_of_its_own(saved, understood, parts, expected):
    draft = understood(saved(unsloth(**parts), "a.py"), **expected)
    assert all("dynamic 4-bit" in text for text in draft.unmodelled)


def test_unsloths_ceiling_alone_stops_no_job(saved, main):
    def verdict(args):
        path = saved(unsloth(load="max_seq_length=131072", args=args), "a.py")
        done = main("predict", path, "--gpu", "RTX 4090", "--gpus", 1, "--json")
        return json.loads(done.stdout)["verdict"]

    assert (verdict(""), verdict("packing=True")) == ("tight", "oom")


def test_a_notebook_is_read_past_its_magics(saved, understood):
    cells = notebook(
        "%%capture\nif colab():\n    !pip install unsloth \\\n  vllm\n%load_ext autoreload",
        "%%bash\nfor x in 1; do echo; done",
        "%env UNSLOTH_VLLM_STANDBY=1\nfiles = !ls\nfiles?",
        unsloth(load="fast_inference=True", method="GRPO"),
    )
    path = saved(cells, "a.ipynb")
    draft = understood(
        path,
        overrides={"hardware.gpu": "T4"},
        sleep=True,
        memory_fraction=0.76,
        precision="fp16-pure",
    )
    assert list(draft.effects.values()) == ["more"]  # what its 4-bit checkpoints keep in 16 bits
    with pytest.raises(InvalidJob, match=r"a\.ipynb: cell 2, line 1: .*Correct"):
        read([saved(notebook("x = 1", "SFTConfig(("), "a.ipynb")])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_script_reads_the_same_however_it_is_saved(saved, encoding):
    path = saved(QLORA, "a.py")
    clean = read([path]).fields
    path.write_bytes(f"# café\n{QLORA}".replace("\n", "\r\n").encode(encoding))
    assert read([path]).fields == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from torchtitan.config import Trainer\nc = Trainer.Config()", "torchtitan.*save_config"),
        ("from megatron.bridge.recipes import llama", "Megatron-Bridge.*save_config_filepath"),
        ("from olmo_core.train import TrainerConfig", "OLMo-core.*--dry-run"),
        ("from nemo import lightning as nl\nnl.Trainer(devices=8)", "NeMo.*--dryrun"),
        (f"{LOAD}for batch in rows:\n    model(batch).backward()", "no trainer.*perfmodel run"),
        ("x = 1\n" * 50_000, "over the limit"),
        ("x = " + "-" * 150 + "1", "nested more than 100"),
        ("x = " + "1+" * 50_000 + "1", "nested more than 100"),
        (
            "f0 = lambda: 1\n"
            + "".join(f"f{n + 1} = lambda: f{n}() + f{n}()\n" for n in range(25))
            + "f25()",
            "100,000 steps",
        ),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_refused_by_name(saved, text, message):
    with pytest.raises(InvalidJob, match=message):
        read([saved(text, "a.py")])


def test_a_script_is_never_run_or_rewritten(saved, tmp_path):
    path = saved(sft(f"open({str(tmp_path / 'ran')!r}, 'w')"), "a.py")
    with pytest.raises(InvalidJob, match="never rewrites Python"):
        OwnFiles([load_all(path)], {}).write({"bf16": True}, tmp_path / "copy.py")
    assert list(tmp_path.iterdir()) == [path]


def test_the_ways_out_name_the_scripts_own_arguments(saved, main):
    def keys(script, gpu):
        done = main("predict", saved(script, "a.py"), "--gpu", gpu, "--gpus", 1, "--json")
        return {key for way in json.loads(done.stdout)["suggestions"] for key in way["own_keys"]}

    found = keys(sft(args="per_device_train_batch_size=1"), "RTX 4090")
    assert "peft_config" in found
    assert not found & {"use_peft", "lora_r", "lora_target_modules"}
    assert "load_in_4bit" in keys(unsloth(load="load_in_4bit=False"), "RTX 4090")


def test_mangled_scripts_are_read_or_refused(saved):
    rng = random.Random(0)
    seeds = [QLORA, unsloth(load="fast_inference=True", method="GRPO"), unsloth(lora="r=8")]
    seeds += [sft(args="max_length=8, deepspeed={'a': 1}", more="peft_config=LoraConfig(r=4)")]
    odd = "None -1 1e999 2j b'x' '' ... [] {} [[1]] {1:2} {'a':{}} x x.y x() x[0] (lambda:0) 9**99 "
    odd += "dict(**x) os.environ model True f'{x}' [None] str.lower 'a'.split() LoraConfig(**x)"
    pieces = [ast.parse(text, mode="eval").body for text in odd.split()]
    outcomes = set()
    for _ in range(200):
        tree = ast.parse(rng.choice(seeds))
        nodes = list(ast.walk(tree))
        own = [node for node in nodes if isinstance(node, ast.Constant | ast.Name)]
        keywords = [node for node in nodes if isinstance(node, ast.keyword)]
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        for _ in range(rng.randint(1, 3)):
            call, piece = rng.choice(calls), rng.choice(rng.choice((pieces, own)))
            if rng.random() < 0.3:
                call.args[rng.randint(0, 1) :] = [piece]
            else:
                name = rng.choice([None, *(each.arg for each in keywords), *ARGUMENTS.split()])
                call.keywords = [each for each in call.keywords if each.arg != name]
                call.keywords.append(ast.keyword(name, piece))
        text = ast.unparse(tree)
        if rng.random() < 0.1:
            text = text[: rng.randrange(len(text))] + rng.choice("(\0'\\%!")
        try:
            resolve_draft(read([saved(text, "a.py")], {"hardware.gpu": "H100"}))
            outcomes.add("read")
        except BadInput:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("line", ["model = add_lora(model)", "applyLoRA(model)", "model.to_peft()"])
def test_adapters_from_another_file_are_asked_for(saved, understood, line):
    script = saved(sft(f"from mine import *\n{line}"), "train.py")
    with pytest.raises(InvalidJob, match=r"--set training\.method="):
        read([script])
    understood(script, overrides={"training.method": "lora"}, method="lora")


def test_weights_that_another_file_freezes_are_named(saved, understood):
    script = saved(sft("from mine import *\nfreeze_layers(model)\nexploratory(model)"), "train.py")
    assert "freezes weights" in understood(script, method="full").unmodelled[0]


@pytest.mark.parametrize(
    ("reward", "is_model"),
    [("'org/judge'", True), ("[f, AutoModel.from_pretrained('a')]", True), ("[f, g()]", False)],
)
def test_a_reward_model_is_named(saved, understood, reward, is_model):
    script = saved(f"{IMPORTS}GRPOTrainer('gpt2', reward_funcs={reward}).train()", "train.py")
    assert ("a reward model" in str(understood(script).unmodelled)) == is_model


@pytest.mark.parametrize(
    ("text", "loss"),
    [
        (LOAD.replace("AutoModel", "AutoLigerKernel"), "chunked"),
        (f"apply_liger_kernel_to_llama()\n{LOAD}", "chunked"),
        (f"apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)\n{LOAD}", "standard"),
    ],
)
def test_a_script_may_call_liger_itself(saved, understood, text, loss):
    script = saved(f"{IMPORTS}{text}Trainer(model, train_dataset=rows).train()", "train.py")
    assert not understood(script, loss=loss, fused_kernels=True).unmodelled


def test_targets_that_only_the_run_knows_are_all_linear_layers(saved, understood):
    script = saved(sft(more="peft_config=LoraConfig(target_modules=found(model))"), "train.py")
    assert "`found(...)`" in understood(script, lora_targets="all-linear").unmodelled[0]


def test_a_model_that_computes_in_fp16_is_not_taken_for_bf16(saved, understood):
    bits = "BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)"
    load = LOAD.replace('dtype="bfloat16"', f"quantization_config={bits}")
    script = saved(sft(args="bf16=False", more="peft_config=LoraConfig()", load=load), "train.py")
    understood(script, precision="fp16-pure")


@pytest.mark.parametrize(
    ("made", "optimizer"),
    [("torch.optim.SGD", "sgd"), ("bnb.optim.PagedAdamW8bit", "paged-adamw-8bit")],
)
def test_the_scripts_own_optimizer_counts(saved, understood, made, optimizer):
    text = sft("import bitsandbytes as bnb", more=f"optimizers=({made}(model.parameters()), None)")
    assert not understood(saved(text, "train.py"), optimizer=optimizer).unmodelled


def test_a_device_map_makes_the_gpus_take_turns(saved, understood):
    script = saved(sft(load=LOAD.replace("dtype=", 'device_map="auto", dtype=')), "train.py")
    understood(script, overrides={"hardware.gpus": 3}, pp=3, dp=1, schedule="sequential")
