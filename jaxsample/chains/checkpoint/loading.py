"""`load`: the draws of a checkpoint, without its model."""

import numpy as np

from jaxsample.chains.checkpoint import formats, keys, parts
from jaxsample.chains.checkpoint.directory import MANIFEST, Directory, DirectoryPath, copy_part
from jaxsample.chains.checkpoint.formats import CheckpointError, Record
from jaxsample.chains.checkpoint.migrations.manifests import may_be_unconstrained
from jaxsample.chains.result import RunResult, add_diverging_flag, warn


def _recover_manifest(directory: Directory) -> Record:
    """From the parts' own records. A later save of the same draws replaces an interrupted one."""
    stored = filter(None, map(parts.read_record, sorted(directory.path.glob("draws-*"))))
    records = list({record["first"]: record for record in stored}.values())
    return {"draws": records, "thin": records[0][keys.THIN]} if records else {}


def load(folder: DirectoryPath) -> RunResult:
    """Read the draws and statistics in a checkpoint directory, finished or not, without the model.

    It takes no lock, so it may read a run in progress. If parts are damaged, it warns and returns
    the draws of the others, with `is_complete` false.

    Args:
        folder: What `run`, `sample_posterior` or `sample_model` was given as `checkpoint`.

    Returns:
        A result without `state`, whose draws have leaves of shape `(chains, draws, ...)`. Dicts
        and lists come back as they were, tuples as lists, and other nodes as dicts. The draws of
        `sample_model` are constrained values by site.

    Examples:
        >>> import tempfile
        >>> sampler = js.posterior.mala(
        ...     lambda m, y: (m - y) ** 2 / 2, np.zeros(3), inverse_temperature=3, step_size=0.5
        ... )
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = js.run(jax.random.key(0), sampler, 0.0, num_draws=20, checkpoint=directory)
        ...     js.chains.load(directory).draws.shape
        (1, 20)
    """
    directory, damaged = Directory(folder), []
    try:
        manifest = directory.read_manifest()
    except CheckpointError:
        if not (manifest := _recover_manifest(directory)):
            raise
        damaged.append(MANIFEST)
    records, intact = manifest.get("draws", []), []
    is_constrained = all(record.get("constrained") for record in records)
    for record in records:
        if part := directory.read_draws_part(record):
            intact.append(part._replace(draws=part.constrained) if is_constrained else part)
        else:
            damaged.append(record["name"])
    if not intact:
        cause = f" that are intact: {', '.join(damaged)} is damaged" if damaged else ""
        raise CheckpointError(f"{directory.path} holds no saved draws{cause}.")
    draw_count, start = sum(part.draw_count for part in intact), 0

    def allocate(array: np.ndarray) -> np.ndarray:
        return np.empty((len(array), draw_count, *array.shape[2:]), array.dtype)

    leaves = [allocate(x) for x in intact[0].draws]
    stats = {name: allocate(x) for part in intact for name, x in part.stats.items()}
    while intact:  # each part is freed as it is copied
        start = copy_part(intact.pop(0), leaves, stats, start)
    if damaged:
        warn(
            f"The checkpoint in {directory.path} is damaged in {', '.join(damaged)}. The result "
            f"holds the {draw_count:,} intact draws of each chain, in order, and may have gaps."
        )
    if may_be_unconstrained(manifest):
        warn(
            f"The checkpoint in {directory.path} has format 2, which records no transforms. If "
            "sample_model wrote it without `transform`, these draws are unconstrained: a positive "
            "site holds its logarithm. Repeat that call to get the constrained values."
        )
    structure = (
        records[-1]["constrained"]
        if is_constrained
        else records[-1]["outline"]["list"].get("0", {})
    )
    draws = formats.decode_structure(structure, leaves)
    return RunResult(draws, add_diverging_flag(stats), None, manifest["thin"], not damaged)
