"""Starts or joins Ray, in the host process, which has not imported Ray before.

By default, Ray queries cloud metadata servers, listens on the external interface, joins the last cluster that ran on
this machine, and writes a token to the user's home directory. A private Ray disables all four.
"""

import logging
import os
import secrets
from pathlib import Path

from msa_search.search.executor.protocol import MAX_SLOTS, HostConfig, get_slot_resource

USER_HOME_VARIABLE = "MSA_SEARCH_HOME"
_PRELOADED_MODULES = ("msa_search.search.executor.host.trainable", "torch._dynamo")


def start_ray(host_config: HostConfig) -> None:
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # otherwise Ray uploads the working directory
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        TUNE_GLOBAL_CHECKPOINT_S="1000000000",  # Tune's snapshots are never read
        TUNE_MAX_PENDING_TRIALS_PG=str(MAX_SLOTS),  # the driver sets the limit
    )
    if host_config.address is None:
        # With this file in HOME, Ray assumes a known cluster type, and queries no metadata server.
        (host_config.temp_directory / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ.update(
            {USER_HOME_VARIABLE: str(Path.home())},
            HOME=str(host_config.temp_directory),
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # binds Ray to loopback, on every operating system
            CUDA_VISIBLE_DEVICES="",  # a worker selects its slot's GPU, before it initializes CUDA
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
    import ray

    if host_config.address is not None:
        ray.init(address=host_config.address, log_to_driver=False, logging_level=logging.ERROR)
        return
    ray.init(
        address="local",
        num_cpus=host_config.prestarted_workers,
        num_gpus=0,
        resources=dict.fromkeys(map(get_slot_resource, range(host_config.slot_count)), 1),
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        object_store_memory=100 * 2**20,
        _temp_dir=str(host_config.temp_directory),
        _system_config={
            # Idle workers import these while the driver prepares the data. torch's optimizers import its compiler.
            "preload_python_modules": [*_PRELOADED_MODULES, host_config.worker_class.partition(":")[0]],
            "worker_niceness": 0,  # at Ray's default of 15, any other process takes nearly all of a worker's core
        },
    )
