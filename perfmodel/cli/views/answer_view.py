"""An answer as text for a terminal."""

import re
import sys
from collections.abc import Sequence

from rich.text import Text

from perfmodel.cli.views.terminal import Block, listed, row, say, styled, warn
from perfmodel.spec import words
from perfmodel.spec.answer import Answer, Suggestion

_COLOURS = {"fits": "green", "tight": "yellow", "oom": "red"}
_BAR = 40
_FIELD_DEFAULT = re.compile(r"(?:(?!generation)\w+\.)?((?:generation\.)?\w+): (\S+)")
# Defaults that the headline or the `Job` row states anyway, and features that are simply off.
_ROUTINE = re.compile(
    r"(hardware\.(gpus|nodes)|parallel\.(tp|pp|cp|ep|sp|chunks)"
    r"|training\.(micro_batch|grad_accum|precision|method|recompute|compile|offload)): \S+"
    r"|training\.objective: lm|parallel\.engine: ddp"
)
_UNSHARDED = "parallel.zero: 0"  # routine where there is no other rank to shard over
_OF_DATA = re.compile(r"tokens on average|--dataset|The samples have")


def show(answer: Answer, verbose: bool) -> None:
    blocks = [*_verdict(answer), "", *_memory(answer), *_duration(answer), *_speed(answer), ""]
    if ways := _to_fit(answer):
        blocks += [*ways, ""]
    blocks += notes(answer, verbose)
    if answer.to_narrow and not answer.depends_on:  # or else the question says it
        blocks.append(row("To narrow", answer.to_narrow))
    say(*blocks)
    warn(words.warnings(answer))


def show_briefly(answer: Answer) -> None:
    memory = answer.memory
    used = f"{words.ranged(memory.allocated_gib, 'GiB')} of {words.figure(memory.capacity_gib)} GiB"
    blocks = [*_verdict(answer), row("Memory", used), *_host(answer), *_duration(answer)]
    say(*blocks, row("Speed", words.rate_range(answer)), *_to_fit(answer), *_data(answer))
    warn(words.warnings(answer))


def headline(word: str, colour: str, text: str) -> Text:
    return Text.assemble((word.upper(), f"bold {colour}"), "  ", styled(text))


def ways_out(suggestions: Sequence[Suggestion]) -> list[Block]:
    blocks: list[Block] = []
    for number, suggestion in enumerate(suggestions, 1):
        change, results = map(listed, words.way_out(suggestion))
        blocks.append(row("To fit" if number == 1 else "", change, f"{number}. "))
        blocks.append(row("", f"{results}. {suggestion.note or ''}", "   "))
    return blocks


def notes(answer: Answer, verbose: bool) -> list[Block]:
    """How the job was understood. Without `verbose`, what cannot change the verdict is left out."""
    blocks = [
        *_data(answer),
        row("Model", listed(words.parameters(answer))),
        row("Job", listed(words.facts(answer.job, words.TRAINING))),
        *_sentences("Assumed", _assumed(answer, verbose)),
    ]
    if verbose or answer.verdict != "oom":
        blocks += _sentences("Unchecked", answer.unchecked)
    if verbose or answer.support == "far" or answer.calibration:
        blocks.append(row("Support", words.support(answer)))
    return blocks


def _sentences(label: str, texts: Sequence[str]) -> list[Block]:
    return [row(label, "; ".join(text.rstrip(".") for text in texts))] if texts else []


def _data(answer: Answer) -> list[Block]:
    return _sentences("Data", [text for text in answer.assumptions if _OF_DATA.search(text)])


def _assumed(answer: Answer, verbose: bool) -> list[str]:
    """Sentences first, and then the fields' defaults in one list."""
    texts = [text for text in answer.assumptions if not _OF_DATA.search(text)]
    if not verbose:
        texts = [text for text in texts if not _is_routine(text, answer)]
    matches = [(text, _FIELD_DEFAULT.fullmatch(text)) for text in texts]
    defaults = listed(f"{match[1]} {match[2]}" for _, match in matches if match)
    return [text for text, match in matches if not match] + [defaults] * bool(defaults)


def _is_routine(assumption: str, answer: Answer) -> bool:
    if assumption == _UNSHARDED:
        return answer.job.parallel.dp == 1
    return bool(_ROUTINE.fullmatch(assumption))


def _verdict(answer: Answer) -> list[Block]:
    word = "it depends" if answer.depends_on else words.outcome(answer.verdict)
    blocks: list[Block] = [headline(word, _COLOURS[answer.verdict], words.subject(answer))]
    for dependency in answer.depends_on:
        blocks += [row("Question", dependency.question), row("", words.cases(dependency))]
    return blocks


def _bar(answer: Answer) -> Text:
    """Solid to the best guess, shaded to the top of its interval, with a mark at the capacity."""
    memory = answer.memory
    solid, shade, free, edge = "█▒·│" if "utf" in (sys.stdout.encoding or "").lower() else "#+.|"
    cell = max(memory.capacity_gib, memory.allocated_gib.high) / _BAR
    used = max(round(memory.allocated_gib.value / cell), 1)
    cells = (solid * used).ljust(round(memory.allocated_gib.high / cell), shade).ljust(_BAR, free)
    room = round(memory.capacity_gib / cell)
    return Text.assemble((cells[:room], _COLOURS[answer.verdict]), edge, (cells[room:], "red"))


def _memory(answer: Answer) -> list[Block]:
    parts = listed(words.memory_parts(answer))
    return [
        row("Memory", _bar(answer) + " " + listed([words.fullness(answer)])),
        row("", listed(words.memory_kinds(answer))),
        row("", f"At the peak ({answer.memory.peak_phase}): {parts}"),
        *_host(answer),
    ]


def _host(answer: Answer) -> list[Block]:
    if not answer.job.training.offload:
        return []
    return [row("", f"Offloading takes {words.host_memory(answer)}")]


def _duration(answer: Answer) -> list[Block]:
    if (found := answer.duration) is None:
        return []
    blocks: list[Block] = [row("Time", listed(words.duration(found)) + _if_it_fits(answer))]
    if cost := found.cost:
        low, high = words.figure(cost.low), words.figure(cost.high)
        blocks.append(row("Cost", f"{words.figure(cost.value)} ({low} to {high})"))
    return blocks


def _speed(answer: Answer) -> list[Block]:
    each = [row("", f"Each GPU: {listed(words.speed_per_gpu(answer))}")]
    return [
        row("Speed", listed(words.speed(answer)) + _if_it_fits(answer)),
        *each * (answer.job.hardware.gpus > 1),
        row("", listed(words.time_parts(answer))),
    ]


def _if_it_fits(answer: Answer) -> str:
    return ", if it did fit" if answer.verdict == "oom" else ""


def _to_fit(answer: Answer) -> list[Block]:
    if answer.verdict == "oom" and not answer.suggestions:
        return [row("To fit", words.NO_WAY_OUT)]
    return ways_out(answer.suggestions)
