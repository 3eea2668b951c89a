"""The images in a batch, from shapes alone."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .batches import batch_size, is_tensor

_OTHER_MEDIA = re.compile("pixel|image|video")


class Images(NamedTuple):
    rows: int  # of the batch
    number: int = 0  # each square counts, where an image is cut into several
    pixels: int = 0  # of them all, if they come whole
    patches: int = 0  # or else their patches
    exact: bool = True  # false with padding or video, or under a key that we don't know

    @property
    def size(self) -> int:
        return self.pixels + self.patches


def images_in(batch: Any) -> Images | None:
    """None for a batch whose parts have no names, so that it may have images or not."""
    if isinstance(batch, tuple) and len(batch) == 1:  # the arguments of a training step
        batch = batch[0]
    if not isinstance(batch, Mapping) or (size := batch_size(batch)) is None:
        return None
    pixels: Any = batch.get("pixel_values")
    grids: Any = batch.get("image_grid_thw")
    others = [
        key
        for key, value in batch.items()
        if key not in ("pixel_values", "image_grid_thw", "image_sizes")
        and _OTHER_MEDIA.search(str(key))
        and value is not None
    ]
    if not is_tensor(pixels) or not all(pixels.shape):
        return Images(size.rows, exact=not others and (pixels is None or is_tensor(pixels)))
    shape = tuple(pixels.shape)
    if len(shape) == 2 and is_tensor(grids):  # Qwen's: a row for each patch
        return Images(size.rows, max(grids.shape[0], 1), patches=shape[0], exact=not others)
    if len(shape) < 4:
        return Images(size.rows, exact=False)
    number = math.prod(shape[:-3])
    padded = "image_sizes" in batch and shape[0] > 1  # to the largest of them
    return Images(size.rows, number, number * math.prod(shape[-2:]), exact=not (others or padded))


class SeenImages(NamedTuple):
    fullest: Images
    its_tokens: int  # of the batch that had them
    mean_size: float


class ImageLog:
    """The images of a run's micro-batches."""

    def __init__(self) -> None:
        self._fullest: Images | None = None
        self._its_tokens = 0
        self._exact = True
        self._total = self._batches = 0

    def see(self, batch: Any, tokens: int) -> None:
        images = images_in(batch)
        self._exact = self._exact and images is not None and images.exact
        if images is None:
            return
        self._total, self._batches = self._total + images.size, self._batches + 1
        if self._fullest is None or (images.size, tokens) > (self._fullest.size, self._its_tokens):
            self._fullest, self._its_tokens = images, tokens

    def summary(self) -> SeenImages | None:
        if self._fullest is None:
            return None
        fullest = self._fullest._replace(exact=self._exact)
        return SeenImages(fullest, self._its_tokens, self._total / self._batches)
