"""The keys of a config.json: their many spellings, and checked values."""

from collections.abc import Mapping
from typing import Any

from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.values import as_bool, as_float, as_int

LARGEST_SIZE = 1 << 24

# Each list has transformers' usual spelling first.
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "encoder_attention_heads",
    "attention_heads",
)
FFN = (
    "intermediate_size",
    "n_inner",
    "ffn_dim",
    "ffn_hidden_size",
    "d_ff",
    "hidden_dim",
    "encoder_ffn_dim",
    "block_ff_dim",
)
VOCAB = ("padded_vocab_size", "vocab_size")


class ModelKeys:
    """One level of a config.json, over the defaults of its architecture.

    Of several spellings, the first that the file holds is read. A `null` in the file switches the
    default off, as it does in transformers.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        where: str,
        prefix: str = "",
        defaults: Mapping[str, object] | None = None,
    ) -> None:
        self.config = config
        self.where = where
        self.prefix = prefix
        self.defaults = defaults or {}

    def section(self, name: str) -> "ModelKeys | None":
        inner = self.config.get(name)
        if not isinstance(inner, Mapping):
            return None
        return ModelKeys(inner, self.where, f"{self.prefix}{name}.")

    def over(self, defaults: Mapping[str, object]) -> "ModelKeys":
        return ModelKeys(self.config, self.where, self.prefix, defaults)

    def plus(self, values: Mapping[str, object]) -> "ModelKeys":
        """As if the file gave these too."""
        return ModelKeys({**self.config, **values}, self.where, self.prefix, self.defaults)

    def has(self, *names: str) -> bool:
        """Whether the file itself gives a value."""
        return any(self.config.get(name) is not None for name in names)

    def find(self, *names: str) -> tuple[str, Any]:
        for name in names:
            if self.config.get(name) is not None:
                return name, self.config[name]
        for name in names:
            if name in self.defaults and name not in self.config:
                return name, self.defaults[name]
        return names[0], None

    def bad(self, name: str, value: object, wanted: str) -> InvalidJob:
        return InvalidJob(f"{self.where}: {self.prefix}{name} is {shown(value)}. Give {wanted}.")

    def _size(self, name: str, value: object, least: int) -> int:
        try:
            size = as_int(value)
        except ValueError:
            size = -1
        if not least <= size <= LARGEST_SIZE:
            raise self.bad(name, value, f"a whole number from {least} to {LARGEST_SIZE:,}")
        return size

    def size(self, *names: str, default: int = 0) -> int:
        name, value = self.find(*names)
        return default if value is None else self._size(name, value, 0)

    def needed(self, *names: str) -> int:
        name, value = self.find(*names)
        if value is None:
            raise InvalidJob(
                f"{self.where}: {self.prefix}{name} is missing. Give the model's whole config.json."
            )
        return self._size(name, value, 1)

    def divisor(self, whole: int, of: str, *names: str) -> int:
        """A number of equal parts, such as heads."""
        parts = self.needed(*names)
        if whole % parts:
            raise self.bad(self.find(*names)[0], parts, f"a number that divides {of}, {whole}")
        return parts

    def sizes(self, name: str, least: int = 1) -> tuple[int, ...]:
        return tuple(self._size(name, item, least) for item in self.items(name))

    def items(self, *names: str) -> list[Any]:
        name, value = self.find(*names)
        if not isinstance(value, list | tuple | None):
            raise self.bad(name, value, "a list")
        return list(value or ())

    def number(self, *names: str, default: float, below: float = LARGEST_SIZE) -> float:
        name, value = self.find(*names)
        try:
            number = default if value is None else as_float(value)
        except ValueError:
            number = -1
        if not 0 <= number < below:
            raise self.bad(name, value, f"a number from 0 to under {below:,}")
        return number

    def flag(self, *names: str, default: bool = False) -> bool:
        name, value = self.find(*names)
        try:
            return default if value is None else as_bool(value)
        except ValueError:
            raise self.bad(name, value, "true or false") from None

    def text(self, *names: str) -> str:
        name, value = self.find(*names)
        if not isinstance(value, str | None):
            raise self.bad(name, value, "a name")
        return (value or "").strip().lower()

    def side(self, name: str, default: int) -> int:
        """The side of a square, which may be written as a pair."""
        if isinstance(self.config.get(name), list | tuple):
            return max(self.sizes(name), default=default)
        return self.size(name) or default
