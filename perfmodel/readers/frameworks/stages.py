"""A job's pipeline, for the formats that list the layers of every chunk."""

from perfmodel.spec.job import Job


def chunk_layers(job: Job) -> list[int]:
    """In the model's order. Earlier stages and chunks take any remainder."""
    parallel = job.parallel
    if len(parallel.stage_layers) > parallel.pp:
        return list(parallel.stage_layers)
    share, left = divmod(job.model.layers, parallel.pp)
    stages = parallel.stage_layers or [share + (stage < left) for stage in range(parallel.pp)]
    return [
        layers // parallel.chunks + (turn < layers % parallel.chunks)
        for turn in range(parallel.chunks)
        for layers in stages
    ]
