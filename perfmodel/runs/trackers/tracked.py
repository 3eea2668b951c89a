"""A run as a tracker holds it."""

from msgspec import Struct, field


class Tracked(Struct, kw_only=True):
    tracker: str
    id: str = ""
    name: str = ""
    date: str = ""
    user: str = ""
    status: str = ""
    machine_gpus: str = ""  # those of one machine, whether or not the run used them
    cells: dict[str, str] = field(default_factory=dict)  # parameters, last metrics and tags
