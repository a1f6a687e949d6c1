"""Manifests of earlier formats. Reading them needs no model."""

import re
from contextlib import suppress
from pathlib import Path

from jaxsample.chains.checkpoint import keys, parts
from jaxsample.chains.checkpoint.formats import Record

_ORBAX_FILE = re.compile(r"(.*/)?(_[A-Z_]+|commit_success\.txt|manifest\.ocdbt|[0-9a-f]{32})")


def _add_file_list(directory: Path, record: Record) -> Record:
    """Format 1's checksum covers the files that the part had then. Others may have been added."""
    if "files" in record:
        return record
    part = directory / record["name"]
    files = parts.list_files(part)
    orbax_files = list(filter(_ORBAX_FILE.fullmatch, files))
    with suppress(OSError):
        if orbax_files != files and parts.compute_checksum(part, orbax_files) == record["sha256"]:
            files = orbax_files
    return {**record, "files": files}


def upgrade_manifest(directory: Path, version: int, manifest: Record) -> Record:
    """Format 1's numbers for the model remain under "probe", for `version1.migrate_state`."""
    if version == 1:
        facts, probe = manifest["identity"]
        draws = [{**record, "outline": manifest["outline"]} for record in manifest["draws"]]
        manifest = {**manifest, "facts": facts, "probe": probe, "draws": draws}
    if "state" in manifest:
        manifest = {**manifest, "state": _add_file_list(directory, manifest["state"])}
    return {**manifest, "draws": [_add_file_list(directory, x) for x in manifest["draws"]]}


def may_be_unconstrained(manifest: Record) -> bool:
    """In format 2, `sample_model` is indistinguishable from `sample_posterior` on a flat dict."""
    last, facts = manifest["draws"][-1], manifest.get("facts")
    sites = last["outline"]["list"].get("0", {}).get("dict", {})
    return (
        "constrained" not in last
        and (facts is None or {keys.RHO, keys.DIGEST_KIND} <= facts.keys())
        and bool(sites)
        and all("leaf" in node for node in sites.values())
    )
