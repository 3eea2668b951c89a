"""The frameworks' own example configs. Each expected value was read off the file, or off the
framework's source where the file is silent."""

import pytest
import yaml

from perfmodel.readers.read import read
from perfmodel.spec.errors import InvalidJob

EXPECTED = yaml.safe_load("""
axolotl/examples/alst/llama3-8b-deepspeed-alst.yaml:
  {seq_len: 500000, cp: 8, zero: 3, engine: deepspeed, loss: chunked, optimizer: adamw-8bit,
   offload: [activations, optimizer, params], precision: bf16-master}
axolotl/examples/distributed-parallel/qwen3-8b-fsdp-tp-cp.yaml:
  {gpus: 8, dp: 2, tp: 2, cp: 2, engine: fsdp2, zero: 3, recompute: none, precision: bf16-pure}
axolotl/examples/expert_parallel/qwen3_30ba3b_ep_fsdp_fft_4gpu.yaml:
  {gpus: 4, dp: 4, ep: 2, experts: 128, engine: fsdp2, attention: flash, loss: standard}
axolotl/examples/gemma3/gemma-3-1b-qlora.yml:
  {method: qlora, quantization: nf4, lora_rank: 32, grad_accum: 4, eval_batch: null}
axolotl/examples/gpt-oss/gpt-oss-20b-fft-fsdp2-offload.yaml:
  {method: full, offload: [activations, optimizer, params], flash_version: 3, loss: chunked}
axolotl/examples/llama-3/3b-fp8-fsdp2.yaml:
  {precision: fp8, compile: true, micro_batch: 16, recompute: none, loss: chunked}
axolotl/examples/llama-3/fft-8b-liger-fsdp.yaml:
  {engine: fsdp1, zero: 3, offload: [optimizer, params], precision: bf16-amp, loss: chunked,
   fused_kernels: true, eval_batch: 2}
axolotl/examples/llama-3/instruct-dpo-lora-8b.yml: {objective: dpo, quantization: int8}
axolotl/examples/llama-3/lora-8b.yml:
  {quantization: int8, saved_modules: [embeddings, head], lora_targets: all-linear,
   optimizer: adamw-8bit}
axolotl/examples/llama-3/qlora-fsdp-70b.yaml:
  {layers: 80, method: qlora, lora_rank: 8, seq_len: 512, engine: fsdp1, zero: 3}
axolotl/examples/mistral/mixtral/mixtral.yml:
  {experts: 8, method: qlora, engine: deepspeed, zero: 2, offload: [optimizer], grad_accum: 2}
llama-factory/examples/extras/galore/llama3_full_sft.yaml:
  {method: full, precision: bf16-pure, recompute: full}
llama-factory/examples/megatron/qwen3_moe_full.yaml:
  {framework: megatron, pp: 4, ep: 2, gpus: 8, zero: 1, recompute: full, grad_accum: 8}
llama-factory/examples/train_full/qwen3_full_sft.yaml:
  {hidden: 2560, zero: 3, engine: deepspeed, precision: bf16-master, recompute: full, grad_accum: 2}
llama-factory/examples/train_lora/qwen3_lora_dpo.yaml:
  {objective: dpo, method: lora, lora_rank: 8, lora_targets: all-linear, reference_free: null}
llama-factory/examples/train_lora/qwen3_lora_sft_ds3.yaml: {method: lora, zero: 3, offload: []}
llama-factory/examples/train_qlora/llama3_lora_sft_gptq.yaml: {method: qlora, quantization: gptq4}
llama-factory/examples/train_qlora/qwen3_lora_sft_otfq.yaml: {method: qlora, quantization: nf4}
llama-factory/examples/v1/train_full/train_full_ulysses_cp.yaml:
  {cp: 2, cp_mode: all-to-all, precision: fp32, engine: fsdp2, recompute: full, method: full}
trl/examples/cli_configs/example_config.yaml:
  {seq_len: 1024, micro_batch: 8, recompute: full, precision: bf16-amp, method: full}
trl/recipes/smollm3/sft/sft.yaml:
  {seq_len: 65536, loss: chunked, eval_batch: null, precision: bf16-pure, objective: lm}
trl/recipes/zephyr-141b-A35b/orpo/config_full.yaml:
  {objective: dpo, reference_free: true, optimizer: adamw-8bit, layers: 56}
trl/recipes/zephyr-7b-beta/dpo/config_full.yaml:
  {objective: dpo, reference_free: null, precision: bf16-amp, seq_len: 1024, eval_batch: 8}
trl/recipes/zephyr-7b-beta/sft/config_full.yaml:
  {seq_len: 2048, micro_batch: 16, loss: standard, objective: lm, zero: 0}
trl/recipes/zephyr-7b-beta/sft/config_qlora.yaml:
  {method: qlora, lora_rank: 16, lora_targets: [q, k, v, o, gate, up, down], micro_batch: 4}
torchtune/gemma2/2B_lora.yaml:
  {hidden: 2304, lora_rank: 64, lora_targets: [q, v, o, gate, up, down], eval_batch: null}
torchtune/llama2/7B_lora_dpo.yaml: {objective: dpo, loss: standard, seq_len: 1024, micro_batch: 4}
torchtune/llama4/scout_17B_16E_full.yaml:
  {experts: 16, tp: 2, offload: [optimizer, params], zero: 3}
torchtune/mistral/7B_full_low_memory.yaml:
  {optimizer: paged-adamw, optimizer_in_backward: true, offload: [activations]}
torchtune/phi4/14B_qlora_single_device.yaml: {hidden: 5120, method: qlora, grad_accum: 8}
torchtune/qwen2_5/7B_lora_single_device.yaml: {hidden: 3584, method: lora, recompute: full}
torchtune/qwen3/8B_full.yaml: {layers: 36, precision: bf16-pure, loss: chunked, method: full}
torchtitan/2024/llama2_70b.toml: {vocab: 32000, tp: 8, sp: true, micro_batch: 16, recompute: full}
torchtitan/deepseek_v3_671b.toml:
  {experts: 256, recompute: selective, compile: false, loss: fused}
torchtitan/llama3_405b.toml: {layers: 126, precision: fp8, compile: true, tp: 8, tp_overlap: true}
torchtitan/llama3_8b.toml:
  {seq_len: 8192, micro_batch: 1, recompute: selective, precision: bf16-amp, zero: 3}
torchtitan/llama4_17bx16e.toml: {experts: 16, tp: 8, micro_batch: 8, precision: bf16-amp}
torchtitan/qwen3_1.7b.toml: {hidden: 2048, micro_batch: 4, seq_len: 4096}
nanotron/config_nanoset.yaml: {hidden: 16, vocab: 50257, gpus: 1, micro_batch: 2}
nanotron/config_tiny_llama.yaml: {gpus: 8, dp: 4, tp: 2, sp: true, kv_heads: 2, zero: 0}
nanotron/doremi/configs/config_2.8b_llama.yaml: {gpus: 16, ffn: 24576, bucket_mb: 120}
nanotron/finemath/openwebmath.yaml: {gpus: 64, zero: 1, global_batch: 256, precision: bf16-master}
nanotron/smollm2/config_smollm2_1B.yaml: {gpus: 256, nodes: 32, sp: false, tied_embeddings: true}
litgpt/tinyllama.yaml: {layers: 22, global_batch: 512, precision: bf16-amp, compile: true}
litgpt/tinystories.yaml: {hidden: 288, ffn: 768, tied_embeddings: true, seq_len: 256, grad_accum: 4}
megatron/deepseekv3_proxy_flex_tp1pp4emp16etp1cp1_release.yaml:
  {gpus: 64, tp: 2, pp: 4, ep: 16, etp: 1, chunks: 2, dense_layers: 3, head_dim: 192, experts: 64,
   stage_layers: [2, 2, 2, 2, 2, 2, 1, 1], shared_expert_ffn: 2048, zero: 1, mtp_layers: 1,
   dispatcher: deepep}
megatron/gpt3_15b_8t_release.yaml:
  {family: gpt, ffn: 24576, kv_heads: 8, vocab: 256000, tp: 8, sp: true, global_batch: 1152,
   activation: squared-relu, tied_embeddings: false, positions: 0, zero: 1}
megatron/mixtral_8x7b_alltoall_tp2pp4ep4_release.yaml:
  {family: llama, experts: 8, experts_per_token: 2, expert_ffn: 14336, tp: 2, pp: 4, ep: 4}
""")
LAUNCHERS = yaml.safe_load("""
accelerate/context_parallel_2gpu.yaml: {gpus: 2, cp: 2, engine: fsdp2, recompute: full}
accelerate/deepspeed_zero1.yaml: {gpus: 8, zero: 1, precision: bf16-master, overlap: false}
accelerate/fsdp2.yaml: {gpus: 8, engine: fsdp2, zero: 3, precision: bf16-amp, recompute: none}
accelerate/fsdp_config_offload.yaml: {gpus: 2, engine: fsdp1, offload: [optimizer, params]}
accelerate/multi_node.yaml: {gpus: 8, nodes: 2, engine: ddp}
accelerate/sp-alst.accelerate-config.yml: {gpus: 4, zero: 3, engine: deepspeed}
accelerate/sp-alst.ds-config.json: {zero: 3, precision: bf16-master}
accelerate/tp_hsdp.yaml: {gpus: 8, tp: 2, dp: 4, shard_group: 2}
axolotl/deepspeed_configs/zero2.json: {zero: 2, offload: [optimizer], overlap: true}
axolotl/deepspeed_configs/zero3_bf16_cpuoffload_all.json: {zero: 3, offload: [optimizer, params]}
deepspeed/ds_z0_config.json: {zero: 0, engine: deepspeed}
deepspeed/ds_z2_autotp_config.json: {zero: 2, tp: 2, overlap: false}
deepspeed/zero_stage1_config.json: {zero: 1, precision: fp16-master, bucket_mb: 32}
deepspeed/zero_stage2_offload_config.json: {zero: 2, offload: [optimizer]}
llama-factory/examples/deepspeed/ds_z3_config.json: {zero: 3, offload: []}
trl/recipes/accelerate_configs/zero3.yaml: {gpus: 8, zero: 3, offload: [], overlap: null}
""")
GRPO = "trl/recipes/Qwen2.5-1.5B-Instruct/grpo/config_demo.yaml"


@pytest.mark.parametrize("name", EXPECTED)
def test_a_whole_job_is_read_offline_and_every_key_is_known(shared, understood, name):
    draft = understood(shared / "configs" / name, **EXPECTED[name])
    assert not [note for note in draft.unmodelled if "unknown to" in note]


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_launchers_file_lays_out_a_job_and_alone_asks_for_a_model(shared, understood, name):
    path = shared / "configs" / name
    understood({"model": "llama-2-7b", "training": {"seq_len": 512}}, path, **LAUNCHERS[name])
    with pytest.raises(InvalidJob, match=f"{path.name}: .* names no model.*--model"):
        read([path])


def test_an_older_grpo_recipe_calls_a_server(shared, understood):
    expected = {"objective": "grpo", "seq_len": 1536, "colocated": False, "loss": "standard"}
    assert not understood(shared / "configs" / GRPO, **expected).unmodelled


def test_no_shared_config_goes_untested(shared):
    folder = shared / "configs"
    names = {
        path.relative_to(folder).as_posix() for path in folder.glob("*/**/*") if path.is_file()
    }
    assert {name for name in names if "hf-model" not in name} == {*EXPECTED, *LAUNCHERS, GRPO}


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("axolotl/examples/alst/llama3-8b-deepspeed-alst.yaml", "tiled_mlp"),
        ("axolotl/examples/llama-3/3b-fp8-fsdp2.yaml", "flex_attention"),
        ("llama-factory/examples/extras/galore/llama3_full_sft.yaml", "use_galore"),
    ],
)
def test_a_setting_that_is_not_modelled_is_named(shared, name, setting):
    assert setting in " ".join(read([shared / "configs" / name]).unmodelled)
