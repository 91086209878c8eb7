import os

import threadpoolctl

from tfa_ppo.training.runtime import process


def test_limit_threads_applies_to_already_loaded_blas(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with threadpoolctl.threadpool_limits(2, user_api="blas"):
        assert {pool["num_threads"] for pool in get_blas_pools()} == {2}
        os.environ.update(dict.fromkeys(process._THREAD_VARIABLES, "1"))  # BLAS is already loaded.
        process.limit_threads(1)
        assert {pool["num_threads"] for pool in get_blas_pools()} == {1}


def get_blas_pools():
    return [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
