"""Imported runs take a site's defaults, unless they may have been measured somewhere else."""

from collections.abc import Iterable

from msgspec.structs import asdict, replace

from perfmodel.runs.import_state import ImportState
from perfmodel.runs.sources import public_sources
from perfmodel.spec.run import Run
from perfmodel.spec.site import FROM_SITE, notes_on, read_site


def with_site_defaults(runs: Iterable[Run], state: ImportState) -> list[Run]:
    """The jobs that perfmodel exported are whole, and a public source's are of its own machines."""
    site, public = read_site(), {source.name for source in public_sources()}
    state.warnings.update(site.warnings)
    filled = []
    for run in runs:
        given = asdict(run.job.hardware)
        stated = {f"hardware.{key}": value for key, value in given.items() if value is not None}
        is_open = run.source not in public and run.job not in state.exported
        if is_open and (defaults := site.for_history(stated)):
            state.defaults.update(notes_on(defaults))
            taken = {name.removeprefix("hardware."): value for name, value in defaults.items()}
            job = replace(run.job, hardware=replace(run.job.hardware, **taken))
            run = replace(run, job=job, metadata=run.metadata | {FROM_SITE: list(taken)})
        filled.append(run)
    return filled
