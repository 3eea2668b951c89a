"""A launch script's training command: its flags, the configs that it names, and its GPUs."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.formats import FRAGMENT, JOB, LAUNCHERS, MODEL_CONFIG, format_of
from perfmodel.readers.scripts.launch_gpus import (
    launch_counts,
    read_gpus,
    sbatch_counts,
    slurm_variables,
)
from perfmodel.readers.scripts.shell import FOLDER, Launch, Script
from perfmodel.readers.scripts.swift_launch import swift_arguments, swift_command
from perfmodel.readers.shell_marks import BRANCH, MARK
from perfmodel.readers.source import Source, find_named, load, load_named
from perfmodel.readers.unread import refuse_unread_command
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.files import MAX_BYTES, opened, read_text

_PROGRAM = re.compile(
    r".*\.py|llamafactory-cli|lmf|axolotl|trl|tune|litgpt|torchtitan\.train"
    r"|(verl|recipe)\.[\w.]*main\w*"
)
_TRAINING_FLAG = re.compile(
    r"(--)?(num.layers|seq.length|micro.batch.size|per.device.train.batch.size|learning.rate|bf16"
    r"|do.train|dataset(.name)?|num.train.epochs|max.steps|gradient.\w+(.steps)?)(=.*)?"
    r"|\+*actor_rollout_ref\.[\w.]+(=.*)?"
)
_CONFIG_FLAGS = frozenset({"config", "config_file", "job.config_file", "yaml_cfg"})
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml")
_FILE_SUFFIXES = (*_CONFIG_SUFFIXES, ".json")
_NO_TRAINERS = frozenset({"cat", "rm", "ls", "pip", "rsync"})
# What is launched beside a job, often with the job's own config: a server, or a tool.
_BESIDE_A_JOB = re.compile(
    r"\b(vllm[-_ ]serve|vllm\.entrypoints|sglang\.launch_server|axolotl[ .](cli\.)?"
    r"(preprocess|inference|merge|evaluate)|(llamafactory-cli|lmf) (export|chat|api|webchat|eval))"
)
_READ_BY_THE_JOB = ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "NPROC_PER_NODE", "NNODES")
_BARE_MARK = re.compile(r"\$[{(]([\w.@]+)[})]")
_MORE_FLAGS = re.compile("args|opts|options|flags|extra", re.IGNORECASE)  # and no switch's value
_SWITCH = re.compile(rb"\b(use_peft|use_peft_lora|use_lora|lora_enable)\b")
_MOST_LISTED = 8
_SHOWN_VALUE = re.compile(r"(?!.*(TOKEN|KEY|SECRET|PASS).*=)\w+=[\w.,-]{0,24}", re.IGNORECASE)
_MOST_INHERITED = 40


def script_sources(text: str, name: str, path: Path) -> list[Source]:
    """The configs that the training command names, then its own flags as one more source."""
    here = Source(name, FRAGMENT, {}, path)
    sbatch = sbatch_counts(text)
    environment = {
        key: value for key, value in os.environ.items() if not (sbatch and key.startswith("SLURM"))
    }
    script, launch = _followed(text, here, environment | slurm_variables(sbatch))
    refuse_unread_command(name, " ".join(launch.words) if _trains(launch.words) else text)
    before, after = _at_the_program(launch.words)
    swift = swift_command(launch.words)
    if swift and not swift.trains:
        raise InvalidJob(
            f"{name}: it runs ms-swift's `{swift}`, which trains nothing. Give a script that runs "
            "`sft`, `pt` or `rlhf`."
        )
    options, _, unknown = _flags(before)
    flags, words, more = _flags(after)
    notes = _other_launches(script, launch, flags, options)
    plain, options = _by_plain_names(flags), _by_plain_names(options)
    # A launcher's option takes one word, and the next starts the program.
    options = {key: item[0] if isinstance(item, list) else item for key, item in options.items()}

    named = [word for word in words if word.endswith(_FILE_SUFFIXES if swift else _CONFIG_SUFFIXES)]
    named += [str(plain.pop(key)) for key in _CONFIG_FLAGS & plain.keys()]
    accelerate = options.get("config_file")
    _find_files([*named, accelerate, *plain.values()], launch, here)
    configs = [_config(reference, launch, here) for reference in named]
    counts = launch_counts(sbatch, before, options, plain, launch.variables)
    counts["command"] = " ".join([*before[-1:], *words[:2]])
    counts["config_file"] = accelerate
    counts["adapts"] = _program_with_adapters(before, here)
    counts["allocator"] = launch.variables.get("PYTORCH_CUDA_ALLOC_CONF")
    if unknown := sorted({*unknown, *more}):
        notes.append(f"{', '.join(unknown)} (set at launch, and may change the flags)")
    counts["unmodelled"] = notes
    counts["assumed"] = _assumed(text, here, script, launch, environment, slurm_variables(sbatch))

    if swift:
        data = {
            **swift_arguments(name, plain, launch.variables),
            "launcher": counts | {"swift": str(swift)},
        }
        script_source = replace(here, data=data, is_script=True)
        return [replace(source, format=swift.format) for source in (*configs, script_source)]
    own = [config.format for config in configs if config.format not in (JOB, *LAUNCHERS)]
    kind = own[0] if own else format_of(plain)
    if kind.startswith("swift") and not own:  # any script may have --model and --dataset
        kind = format_of({key: item for key, item in plain.items() if key != "dataset"})
    if kind in (JOB, FRAGMENT) and any(key in plain for key in ("seq_length", "micro_batch_size")):
        kind = "megatron"
    trains = own or any(map(_TRAINING_FLAG.fullmatch, plain))
    if kind in (JOB, FRAGMENT, *LAUNCHERS, MODEL_CONFIG) or not trains:
        raise InvalidJob(
            f"{name}: no training command was found in this script. It must hold the flags of "
            "Megatron or the Hugging Face Trainer, or name a config. Give the config itself, "
            "or the Python script."
        )
    data = {**(flags if kind == "megatron" else plain), "launcher": counts}
    return [*configs, replace(here, format=kind, data=data, is_script=True)]


def _program_with_adapters(before: list[str], here: Source) -> str | None:
    """The launched Python file, if it is here, and makes adapters for which it has no switch."""
    program = "".join(before[-1:])
    path = find_named(_past_unknown_folders(program), here) if program.endswith(".py") else None
    if path is None:
        return None
    with opened(path) as file:
        code = file.read(MAX_BYTES)
    return program if b"LoraConfig(" in code and not _SWITCH.search(code) else None


def _followed(text: str, here: Source, environment: Mapping[str, str]) -> tuple[Script, Launch]:
    def sourced(reference: str) -> str | None:
        path = find_named(_past_unknown_folders(reference), here)
        return read_text(path) if path else None

    for exits in (True, False):  # a script may exit at once, as it was given no arguments
        script = Script(environment, sourced, exits)
        try:
            script.follow(text)
        except RecursionError:
            raise InvalidJob(f"{here.name}: it is nested too deeply to be followed.") from None
        except ValueError as error:
            raise InvalidJob(f"{here.name}: {error}.") from None
        launch = _training_launch(script)
        if _trains(launch.words) and (script.is_running or launch in script.launches):
            break
    return script, launch


def _training_launch(script: Script) -> Launch:
    """The training command with the most flags, and of several the first."""

    def weight(launch: Launch) -> tuple[bool, bool, int]:
        swift = swift_command(launch.words)
        is_beside = _BESIDE_A_JOB.search(" ".join(launch.words))
        flags = sum(
            word.startswith(("--", "actor_rollout_ref.")) or word.endswith(_CONFIG_SUFFIXES)
            for word in launch.words
        )
        return bool(swift and swift.trains), _trains(launch.words) and not is_beside, flags

    # A file of bare flags has one or more a line, and no program.
    bare = [
        word for each in script.launches if each.words[0].startswith("--") for word in each.words
    ]
    programs = [each for each in script.launches if each.words[0] not in _NO_TRAINERS]
    launches = [Launch(bare, script.variables), *programs]
    launch = max(launches, key=lambda each: weight(each)[::2])
    if _trains(launch.words) or swift_command(launch.words):
        return max(launches, key=weight)
    # The flags may wait in a variable, for a here-document or a script that sources this one.
    held = [[word.strip("'\"") for word in text.split()] for text in script.variables.values()]
    held = [words for words in held if any(map(_TRAINING_FLAG.fullmatch, words))]
    return max([*launches, *(Launch(words, script.variables) for words in held)], key=weight)


def _at_the_program(words: list[str]) -> tuple[list[str], list[str]]:
    """The launcher's words up to the program, and the program's arguments."""
    start = next((at + 1 for at, word in enumerate(words) if _PROGRAM.fullmatch(word)), 0)
    if swift := swift_command(words):
        start = swift.at + 1
    return words[:start], words[start:]


def _other_launches(
    script: Script, launch: Launch, flags: dict[str, Any], options: dict[str, Any]
) -> list[str]:
    """Mark the flags that differ in a launch which may run instead. Note those that run as well."""
    differing: dict[str, None] = {}
    is_earlier = launch in script.launches
    for other in script.launches:
        is_earlier &= other is not launch
        before, after = _at_the_program(other.words)
        if not before or not _trains(other.words) or _is_a_tool(other.words, launch.words):
            continue
        is_instead = not launch.is_sure or (is_earlier and not other.is_sure)
        for ours, words in ((flags, after), (options, before)):
            theirs = _flags(words)[0]
            for key in [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]:
                if is_instead:
                    marks = MARK.search(f"{ours.get(key)} {theirs.get(key)}")
                    ours[key] = f"$({marks[1] if marks else BRANCH}?)"
                else:
                    differing[key] = None
        if _configs(other.words) != _configs(launch.words):
            differing["their configs"] = None
    listed = ", ".join(list(differing)[:_MOST_LISTED])
    return [f"the script's other launches, which differ in {listed}"] * bool(differing)


def _is_a_tool(words: list[str], training: list[str]) -> bool:
    """Whether a command is of another program or subcommand, such as `axolotl preprocess`."""

    def program(command: list[str]) -> list[str]:
        before, after = _at_the_program(command)
        return before[-1:] + [word for word in after[:1] if word.isalpha()]

    return program(words) != program(training)


def _assumed(
    text: str,
    here: Source,
    script: Script,
    launch: Launch,
    environment: dict[str, str],
    slurm: dict[str, str],
) -> list[str]:
    """What the command owes to the environment. Paths and secrets are named, and not shown."""
    used = []
    for name in sorted(script.inherited & environment.keys())[:_MOST_INHERITED]:
        others = {key: value for key, value in environment.items() if key != name}
        without = _followed(text, here, others | slurm)[1]
        if without.words != launch.words or name in _READ_BY_THE_JOB:
            setting = f"{name}={environment[name]}"
            used.append(setting if _SHOWN_VALUE.fullmatch(setting) else name)
    unset = sorted(f"${name}" for name in script.unset)
    return [f"From the environment: {', '.join(used)}"] * bool(used) + [
        f"Not set, so empty in the script's conditions: {', '.join(unset)}"
    ] * bool(unset)


def _find_files(values: list[Any], launch: Launch, here: Source) -> None:
    """Settle the named files that the script has written, or that lie where it has moved to."""
    folder = re.sub(r".*//", "/", _past_unknown_folders(launch.variables.get(FOLDER, ".") + "/"))
    for reference in (str(value) for value in values if str(value).endswith(_FILE_SUFFIXES)):
        if os.path.normpath(reference) in launch.written:
            here.named[reference] = None
        elif FOLDER in launch.variables and (path := find_named(folder + reference, here)):
            here.named[reference] = load(path)


def _config(reference: str, launch: Launch, script: Source) -> Source:
    known = reference if reference in script.named else _past_unknown_folders(reference)
    found = load_named(known, script) or load_named(f"{known}.yaml", script)
    if found is None:
        is_written = os.path.normpath(reference) in launch.written
        raise InvalidJob(
            f"{script.name}: it launches {shown(reference, 100)}, which "
            f"{'it writes first' if is_written else 'was not found'}. "
            "Give that config in place of the script."
        )
    return replace(found, name=known)


def _past_unknown_folders(reference: str) -> str:
    return re.sub(r".*[)}]/", "", reference)


def _by_plain_names(flags: dict[str, Any]) -> dict[str, Any]:
    return {key.lstrip("-+").replace("-", "_"): value for key, value in flags.items()}


def _trains(words: list[str]) -> bool:
    if swift := swift_command(words):
        return swift.trains
    return any(map(_TRAINING_FLAG.fullmatch, words)) or bool(_configs(words))


def _configs(words: list[str]) -> list[str]:
    return [word for word in _at_the_program(words)[1] if word.endswith(_CONFIG_SUFFIXES)]


def _flags(words: list[str]) -> tuple[dict[str, Any], list[str], list[str]]:
    """Flags with their values, the other words, and variables that may hold more flags."""
    values: dict[str, list[str]] = {}
    others, unknown = [], []
    current: list[str] | None = None
    for word in words:
        key, equals, value = word.partition("=")
        if word.startswith("--") or (equals and current != [] and re.fullmatch(r"\+*[\w.]+", key)):
            current = values[key] = [value] if equals else []
        elif (mark := _BARE_MARK.fullmatch(word)) and (current != [] or _MORE_FLAGS.search(word)):
            unknown.append(mark[1].replace("...", "$(...)"))
        elif current is None or (current and word.endswith(_CONFIG_SUFFIXES)):
            others.append(word)
        else:
            current.append(word)
    flags = {
        key: items if len(items) > 1 else items[0] if items else True
        for key, items in values.items()
    }
    return flags, others, unknown


def read_launcher(config: ConfigKeys) -> None:
    """What `script_sources` found outside the program's own flags."""
    read_gpus(config)
    if "expandable_segments:true" in config.word("launcher.allocator"):
        config.put("training.expandable_segments", True, "launcher.allocator")
    if reference := config.get("launcher.config_file"):
        config.named.append(("accelerate", str(reference), "launcher.config_file"))
    config.draft.unmodelled += config.get("launcher.unmodelled") or []
    config.draft.assumptions += config.get("launcher.assumed") or []
    config.skip("launcher")


def question_marks(config: ConfigKeys) -> None:
    """After the format's reader: no value that only the launch knows passes in silence."""
    for key, value in config.values.items():
        is_ours = config.home(key).is_script and not key.startswith("launcher.")
        if not is_ours or "$" not in str(value) or "/" in str(value) or config.is_harmless(key):
            continue
        spelling = config.spelling(key)
        fields = [name for name, origin in config.draft.origins.items() if origin.key == spelling]
        if key in config.answered or (fields and config.given.keys() >= {*fields}):
            continue
        if fields and "?)" in str(value):
            raise config.bad_value(key, "", fields[0])
        if key in config.used:
            config.unmodelled(key, "only the launch knows its value")
