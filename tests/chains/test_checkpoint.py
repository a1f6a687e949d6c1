import asyncio
import errno
import fcntl
import json
import os
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample.chains import CheckpointError, SamplingWarning, host, load
from jaxsample.chains.checkpoint import directory as directory_module
from jaxsample.chains.checkpoint.directory import Directory
from jaxsample.chains.progress import ProgressBar
from tests.chains import job
from tests.chains.support import read_files
from tests.models import Y, build_location_sampler
from tests.support import make_key, start_python


def run(directory, sampler=None, seed=0, position=1.0, **options):
    options = {"devices": jax.devices()[:1], **options}
    options = {"num_draws": 30, "num_chains": 2, "num_warmup": 5, "thin": 3, **options}
    return js.run(
        make_key(seed),
        sampler or build_location_sampler(),
        position,
        checkpoint=directory,
        **options,
    )


def test_a_larger_num_draws_extends_the_run_without_rewriting_it(tmp_path):
    expected = run(None, num_draws=50)
    run(tmp_path)
    early = read_files(next(tmp_path.glob("draws-*")))
    for result in (run(tmp_path, num_draws=50), run(str(tmp_path), num_draws=50), load(tmp_path)):
        np.testing.assert_array_equal(result.draws, expected.draws)
        np.testing.assert_array_equal(result.acceptance_rate, expected.acceptance_rate)
    assert early.items() <= read_files(tmp_path).items()
    assert len(list(tmp_path.glob("state-*"))) == 1
    np.testing.assert_array_equal(run(tmp_path, num_draws=10).draws, expected.draws[:, :10])
    assert load(tmp_path).draws.shape == (2, 50)


def read_saved_step(directory):
    manifest = directory / "manifest.json"
    return json.loads(manifest.read_text())["run"]["step"] if manifest.exists() else 0


@pytest.mark.slow
def test_sigkill_and_sigterm_resume_to_the_same_draws(tmp_path):
    """The SIGKILL job saves after every step. The SIGTERM job saves only on the signal."""
    one_device = {"devices": jax.devices()[:1]}
    killed = start_python(job.__file__, "save-always", tmp_path)
    try:
        deadline = time.monotonic() + 200
        while read_saved_step(tmp_path) < 1:
            assert killed.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        killed.send_signal(signal.SIGSTOP)
        assert read_saved_step(tmp_path) < 60  # still in warmup
        with pytest.raises(CheckpointError, match="in use"):
            job.sample(checkpoint=tmp_path, **one_device)
        killed.send_signal(signal.SIGCONT)
        time.sleep(0.02)
    finally:
        killed.kill()
        killed.communicate()
    terminated = start_python(job.__file__, "terminate", tmp_path)
    errors = terminated.communicate(timeout=200)[1]
    assert terminated.returncode == -signal.SIGTERM, errors
    assert 0 < load(tmp_path).draws["w"].shape[1] < 300
    resumed, expected = job.sample(checkpoint=tmp_path, **one_device), job.sample(**one_device)
    np.testing.assert_array_equal(resumed.draws["w"], expected.draws["w"])
    assert resumed.settings == expected.settings


@pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
def test_sigterm_in_every_warmup_stage_resumes_to_the_same_draws(tmp_path, monkeypatch):
    """Each call finishes one stage, and is terminated in the middle of the next."""
    options, stages = {"devices": jax.devices()[:1], "num_draws": 20}, []
    expected = job.sample(**options)

    def send_sigterm(self, steps, stage, stats):
        if not steps:
            stages.append(stage)
            if len(set(stages[:-1])) > 1:
                signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(ProgressBar, "advance", send_sigterm)
    before, steps, resumed = signal.signal(signal.SIGTERM, lambda *_: None), [], None
    try:
        while resumed is None and len(steps) < 60:
            stages.clear()
            with suppress(SystemExit):
                resumed = job.sample(checkpoint=tmp_path, **options)
            steps.append(read_saved_step(tmp_path))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(steps) > 2 and steps == sorted(set(steps))
    np.testing.assert_array_equal(resumed.draws["w"], expected.draws["w"])


def test_user_sigterm_handler_runs_after_the_save(tmp_path, monkeypatch):
    saved_draws, advance = [], host.HostLoop._run_chunk

    def send_sigterm(self, span, *arguments):
        if span.start >= 40:
            signal.raise_signal(signal.SIGTERM)
        return advance(self, span, *arguments)

    def handler(*_):
        saved_draws.append(load(tmp_path).draws)

    monkeypatch.setattr(host, "_CHUNK_SECONDS", 0)
    monkeypatch.setattr(host.HostLoop, "_run_chunk", send_sigterm)
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.warns(SamplingWarning, match="Interrupted"):
            result = run(tmp_path)
    finally:
        assert signal.signal(signal.SIGTERM, before) is handler
    np.testing.assert_array_equal(saved_draws, [result.draws])


def test_save_is_synced_before_the_previous_one_is_deleted(tmp_path, monkeypatch):
    run(tmp_path)
    events, replace = [], Path.replace

    def record_deletion(path, ignore_errors):
        events.append("delete")

    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", lambda *paths: events.append("commit") or replace(*paths))
    monkeypatch.setattr(directory_module, "shutil", SimpleNamespace(rmtree=record_deletion))
    run(tmp_path, num_draws=50)
    commit = events.index("commit")
    parts = list(tmp_path.glob("*-0000000155"))
    written = [tmp_path, tmp_path / "manifest.json", *parts, *tmp_path.glob("*-0000000155/**/*")]
    assert len(parts) == 2 and {path.stat().st_ino for path in written} <= set(events[:commit])
    assert events[commit:] == ["commit", tmp_path.stat().st_ino, "delete"]


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_rejected(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="URL"):
        run(url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing", ["_write", "_commit"])
def test_failed_write_preserves_the_checkpoint(tmp_path, monkeypatch, failing):
    expected = run(None, num_draws=50).draws
    run(tmp_path)

    def raise_disk_full(*args, **details):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.warns(SamplingWarning, match="No space left"):
        patch.setattr(Directory, failing, raise_disk_full)
        np.testing.assert_array_equal(run(tmp_path, num_draws=50).draws, expected)
    np.testing.assert_array_equal(load(tmp_path).draws, expected[:, :30])
    np.testing.assert_array_equal(run(tmp_path, num_draws=50).draws, expected)


def test_keyboard_interrupt_keeps_completed_draws(tmp_path, monkeypatch):
    expected, advance = run(None).draws, host.HostLoop._run_chunk

    def interrupt(self, span, is_learning):
        if span.start >= 40:
            raise KeyboardInterrupt
        return advance(self, span, is_learning)

    with monkeypatch.context() as patch, pytest.warns(SamplingWarning, match="Interrupted"):
        patch.setattr(host, "_CHUNK_SECONDS", 0)
        patch.setattr(host.HostLoop, "_run_chunk", interrupt)
        partial = run(tmp_path)
    assert not partial.is_complete
    np.testing.assert_array_equal(partial.draws, expected[:, :11])
    np.testing.assert_array_equal(load(tmp_path).draws, partial.draws)
    np.testing.assert_array_equal(run(tmp_path).draws, expected)


def test_another_runs_directory_is_rejected_and_untouched(tmp_path):
    run(tmp_path)
    before = read_files(tmp_path)
    others = {
        "key": {"seed": 1},
        "data": {"sampler": build_location_sampler(Y + 1e-4)},
        "settings": {"sampler": build_location_sampler(step_size=0.81)},
        "position": {"position": 2.0},
        "thin": {"thin": 4},
        "num_chains": {"num_chains": 3},
        "transform": {"transform": lambda x: 2 * x},
        "shapes": {"transform": lambda x: x[None]},
    }
    for cause, changes in others.items():
        with pytest.raises(CheckpointError, match=f"another run.*{cause}"):
            run(tmp_path, **changes)
    assert read_files(tmp_path) == before


def test_a_damaged_directory_is_rejected_and_untouched(tmp_path):
    run(tmp_path)
    for file, data in read_files(tmp_path).items():
        for damage in (data[: len(data) // 2], data[:-9] + b"7" + data[-8:], None):
            if damage == data or file.name in (".lock", "part.json"):
                continue
            file.unlink() if damage is None else file.write_bytes(damage)
            before = read_files(tmp_path)
            with pytest.raises(CheckpointError, match="damaged"):
                run(tmp_path, num_draws=40)
            assert read_files(tmp_path) == before
            file.write_bytes(data)


def test_one_damaged_part_leaves_the_other_draws_loadable(tmp_path):
    expected = [run(tmp_path, num_draws=count) for count in (10, 20, 30)][-1].draws
    next(tmp_path.glob("state-*/_METADATA")).unlink()
    np.testing.assert_array_equal(load(tmp_path).draws, expected)
    middle = sorted(tmp_path.glob("draws-*"))[1]
    for damaged in (middle / "manifest.ocdbt", tmp_path / "manifest.json"):
        damaged.write_text("{")
        with pytest.warns(SamplingWarning, match=f"{middle.name}.*20 intact"):
            result = load(tmp_path)
        np.testing.assert_array_equal(result.draws, expected[:, np.r_[:10, 20:30]])
        assert not result.is_complete and result.thin == 3


def test_unrelated_files_are_ignored_but_a_directory_without_manifest_must_be_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(CheckpointError, match=r"thesis\.tex"):
        run(tmp_path)
    (tmp_path / "thesis.tex").unlink()
    run(tmp_path)
    for directory in [tmp_path, *tmp_path.glob("*-*"), *tmp_path.glob("*-*/d")]:
        (directory / "notes.txt").write_text("stray")
    np.testing.assert_array_equal(run(tmp_path, num_draws=50).draws, run(None, num_draws=50).draws)


class SamplerWithExtraStatistic(NamedTuple):
    inner: js.CsMALA

    def init(self, position, key):
        return self.inner.init(position, key)

    def step(self, key, state):
        state, info = self.inner.step(key, state)
        return state, {**info._asdict(), "is_divergent": True}


def test_statistics_missing_from_earlier_saves_are_nan(tmp_path):
    first = run(tmp_path)
    with pytest.warns(SamplingWarning, match=r"\[60, 60\]"):
        longer = run(tmp_path, SamplerWithExtraStatistic(build_location_sampler()), num_draws=50)
    for result in (longer, load(tmp_path)):
        np.testing.assert_array_equal(result.stats["is_divergent"][0], [np.nan] * 30 + [1] * 20)
        np.testing.assert_array_equal(result.stats["is_outside"][:, :30], first.stats["is_outside"])


@pytest.mark.parametrize("name", ["mlp[32,32]", "a\\b", "c:\\*?{x} %41|#é\n", os.fsdecode(b"\xff")])
def test_special_characters_in_the_path_work_and_the_path_is_not_stored(tmp_path, name):
    directory = tmp_path / name / name
    run(directory)
    draws = run(directory, num_draws=40).draws
    np.testing.assert_array_equal(load(directory).draws, draws)
    assert [entry.name for entry in tmp_path.iterdir()] == [name]
    assert not any(b"/tmp" in content for content in read_files(directory).values())


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_marker_file_is_the_lock(tmp_path, monkeypatch, code):
    def raise_unsupported(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    first = run(tmp_path).draws
    marker = tmp_path / ".lock-marker"
    marker.write_text("12345\nanother-node\n")
    with pytest.raises(CheckpointError, match=f"in use.*delete {marker}"):
        run(tmp_path, num_draws=40)
    marker.unlink()
    np.testing.assert_array_equal(run(tmp_path, num_draws=40).draws[:, :30], first)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_saves_past_a_file_size_limit_give_one_warning(tmp_path, monkeypatch, capfd, caplog):
    options = {"transform": lambda x: jax.random.normal(make_key(), (3, 20_000)) + x}
    run(tmp_path, num_draws=1, **options)
    entries, limits = set(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(host, "_CHUNK_SECONDS", 0)
    capfd.readouterr()
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.warns(SamplingWarning, match="could not be written") as warnings:
            result = run(tmp_path, num_draws=5, checkpoint_seconds=1e-6, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(warnings) == 1 and result.is_complete
    assert not capfd.readouterr().err and not caplog.records
    assert set(tmp_path.iterdir()) == entries


def test_dict_keys_keep_their_types(tmp_path):
    def transform(x):
        return {"a": {2: x, 10: 2 * x}, "b": {(0, "x"): x}, "3": {0.5: [x]}}

    draws = run(tmp_path, transform=transform).draws
    np.testing.assert_equal(load(tmp_path).draws, draws)


def test_the_callers_event_loop_is_unchanged(tmp_path):
    async def resume():
        return run(tmp_path, num_draws=40).draws

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        run(tmp_path)
        load(tmp_path)
        assert asyncio.get_event_loop() is loop
        assert loop.run_until_complete(resume()).shape == (2, 40)
    finally:
        asyncio.set_event_loop(None)
        loop.close()
