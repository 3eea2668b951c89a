"""TrainingArguments without TRL: read as TRL's configs are, but with fewer keys to change."""

from msgspec.structs import replace

from perfmodel.readers.frameworks import trl, trl_keys

FORMAT = replace(trl.FORMAT, title="the Trainer", refusals=trl_keys.script_refusals)
