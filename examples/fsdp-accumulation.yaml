model: qwen2.5-14b
hardware: {gpu: A100-80GB, gpus: 8}
training: {seq_len: 2048, grad_accum: 4, precision: bf16-amp, recompute: full}
parallel: {engine: fsdp2, reduce_dtype: fp32}
