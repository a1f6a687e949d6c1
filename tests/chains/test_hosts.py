import signal
import socket

import numpy as np
import pytest

import jaxsample as js
from jaxsample.chains.checkpoint.digests import compute_row_digest
from jaxsample.posterior.model.inputs import check_data
from tests.chains import job
from tests.models import assert_moments_close, make_rare_feature_problem
from tests.support import start_python


@pytest.mark.slow
def test_two_processes_match_one_shard_rows_and_both_exit_on_sigterm(tmp_path):
    data, *moments = make_rare_feature_problem()
    for index, rows in enumerate([slice(10_000), slice(10_000, None)]):
        np.savez(tmp_path / f"run-halves{index}.npz", x=data[0][rows], y=data[1][rows])
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [
        start_python(job.__file__, "two-hosts", tmp_path / "run", port, index) for index in (0, 1)
    ]
    try:
        untuned, x, draws = job.sample_untuned(), job.sample_matrices(None), []
        for index, process in enumerate(processes):
            errors = process.communicate(timeout=300)[1]
            assert process.returncode == -signal.SIGTERM, errors
            with np.load(tmp_path / f"run{index}.npz") as saved_arrays:
                draws.append(saved_arrays["draws"])
                np.testing.assert_allclose(saved_arrays["untuned"], untuned, atol=1e-5)
                np.testing.assert_allclose(saved_arrays["x"], x, atol=1e-5)
                assert_moments_close(saved_arrays["halves"], *moments)
                assert saved_arrays["hash"] == compute_row_digest(check_data(data))
    finally:
        for process in processes:
            process.kill()
    saved = js.chains.load(tmp_path / "run").draws["w"]
    assert 300 < saved.shape[1] < 100_000
    np.testing.assert_array_equal(draws, [saved[:, :300]] * 2)
