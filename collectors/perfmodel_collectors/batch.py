"""Random data. A sample depends on its place in the global batch, and not on the layout."""

import math

import torch

from perfmodel_collectors.order import Job, sequences_per_sample

CHANNELS = 3
RESERVED_IDS = 4  # transformers looks for padding and end-of-text among the first ids
IMAGE_ID = RESERVED_IDS - 1
DEFAULT_CLASSES = 2

Batch = dict[str, torch.Tensor]


def make_batch(job: Job, size: int, dp_rank: int, device: torch.device) -> Batch:
    """One micro-batch, under transformers' names. It is used for every forward pass."""
    size *= sequences_per_sample(job)
    samples = [_sample(job, index) for index in range(dp_rank * size, (dp_rank + 1) * size)]
    batch = {key: torch.stack([sample[key] for sample in samples]).to(device) for key in samples[0]}
    if "image_grid_thw" in batch:  # Qwen takes the patches of all images as one sequence
        batch["pixel_values"] = batch["pixel_values"].flatten(0, 1)
    return batch


def _sample(job: Job, index: int) -> Batch:
    model, training = job.model, job.training
    random = torch.Generator().manual_seed(index)
    label = torch.randint(model.classes or DEFAULT_CLASSES, (), generator=random)
    if model.family in ("vit", "swin"):
        image = torch.randn(CHANNELS, model.image_size, model.image_size, generator=random)
        return {"pixel_values": image, "labels": label}

    def tokens(length: int) -> torch.Tensor:
        lowest = min(RESERVED_IDS, model.vocab - 1)
        return torch.randint(lowest, model.vocab, (length,), generator=random)

    ids = tokens(training.seq_len)
    if training.objective == "classification":
        return {"input_ids": ids, "labels": label}
    length = training.target_len if model.family == "t5" else None
    sample = {"input_ids": ids, "labels": tokens(length or training.seq_len)}
    if training.images:
        ids[: training.image_tokens] = IMAGE_ID
        sample |= _image(job, (ids == IMAGE_ID).long(), random)
    return sample


def _image(job: Job, is_image: torch.Tensor, random: torch.Generator) -> Batch:
    """As the model's processor hands it over: a square, or patches in the squarest grid."""
    vision, tokens = job.model.vision, job.training.image_tokens
    if side := vision.get("image_size"):
        pixels = torch.randn(CHANNELS, side, side, generator=random)
        return {"pixel_values": pixels, "token_type_ids": is_image}
    rows = max(count for count in range(1, math.isqrt(tokens) + 1) if tokens % count == 0)
    merged = math.isqrt(vision["merge"])
    width = CHANNELS * vision["frames"] * vision["patch_size"] ** 2
    return {
        "pixel_values": torch.randn(tokens * vision["merge"], width, generator=random),
        "image_grid_thw": torch.tensor([1, rows * merged, tokens // rows * merged]),
        "mm_token_type_ids": is_image,
    }
