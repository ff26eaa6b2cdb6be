"""End-to-end searches in subprocesses, on the local Ray instance that the driver starts."""

import json
import os
import re
import signal

import doubles
import pandas as pd
import pytest
from processes import SearchProcess, count_records, require_namespaces, wait_until

from support import COMMAND, read_records, read_scores, read_table, write_space

SEARCH_ARGS = ["--space", "space.yaml", "--out", "run", "--confirm", "0"]
SINGLE_CPU_ENV = {"SLURM_CPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": ""}


def test_search_interrupted_by_signals_matches_uninterrupted_run(msa, tmp_path):
    write_space(trials=10, fixed={"train.max_epochs": 6, "train.batch_size": 2})
    msa("--space", "space.yaml", "--out", "reference", "--confirm", 0)

    def start_search(epoch_count):
        search = SearchProcess(doubles.build_command("CheckpointingRunner", *SEARCH_ARGS), tmp_path, **SINGLE_CPU_ENV)
        target_epoch_count = count_records("run", "epoch") + epoch_count
        search.wait_until(lambda: count_records("run", "epoch") >= target_epoch_count)
        search.list_processes()
        return search

    with start_search(epoch_count=8) as search:
        search.driver.kill()
        search.wait_for_exit(-signal.SIGKILL)
    with start_search(epoch_count=2) as search:
        search.driver.send_signal(signal.SIGINT)
        assert "Stopped by Ctrl-C" in search.wait_for_exit(130, timeout=20)
        assert read_table("run", "trials").epochs.sum() > 6
    for signal_number, exit_code in ((signal.SIGTERM, 143), (signal.SIGUSR1, 75)):
        with start_search(epoch_count=2) as search:  # like SLURM, signal every process, the driver last
            for process in sorted(search.list_processes(), key=lambda process: process.pid == search.driver.pid):
                if process.is_running():
                    process.send_signal(signal_number)
            search.wait_for_exit(exit_code, timeout=20)
    with start_search(epoch_count=2) as search:
        wait_until(search.list_workers)[0].kill()
        output = search.wait_for_exit()
    assert "will be tried again, as its worker died" in output
    assert not re.search(r"\bray\b|Warning|Tune|INFO|\x1b", output)
    assert not read_records("run", "crash") and len(read_records("run", "end")) == 10
    assert read_scores("run").equals(read_scores("reference"))
    assert read_scores("run", "epochs").equals(read_scores("reference", "epochs"))


def test_trials_share_gpus_and_out_of_memory_trial_is_retried_exclusively(tmp_path):
    write_space(tmp_path / "space.yaml", trials=24)
    injected_failures = json.dumps({"trial-14 1": "out_of_memory"})
    with SearchProcess(
        doubles.build_command("StubRunner", *SEARCH_ARGS, gpu_count=2),
        tmp_path,
        INJECTED_FAILURES=injected_failures,
        SECONDS_PER_TRIAL="1",
    ) as search:
        assert "will run exclusively" in search.wait_for_exit()
    attempts = pd.DataFrame(map(json.loads, (tmp_path / "attempts.jsonl").read_text().splitlines()))
    attempts["trials_on_gpu"] = [
        ((attempts.gpu == row.gpu) & (attempts.start_time < row.end_time) & (attempts.end_time > row.start_time)).sum()
        for row in attempts.itertuples()
    ]
    assert attempts.set_index("job").gpu[["trial-0", "trial-1"]].tolist() == ["MIG-0", "MIG-1"]
    assert attempts[attempts.attempt > 1][["job", "trials_on_gpu"]].to_numpy().tolist() == [["trial-14", 1]]
    # Whether the 1 s trials overlap depends on how fast their workers start, so this checks the recorded slot count.
    assert max(session["workers"] for session in read_records(tmp_path / "run", "session")) == 4
    assert (attempts.groupby("pid").gpu.nunique() == 1).all()
    assert attempts.pid.nunique() <= 7  # four slots, the exclusive trial, and two replacements after it
    assert set(read_table(tmp_path / "run", "trials").state) == {"complete"}
    assert not read_records(tmp_path / "run", "crash")


def test_unusable_gpu_stops_search(tmp_path):
    write_space(tmp_path / "space.yaml")
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    with SearchProcess(doubles.build_command("DefaultRunner", *SEARCH_ARGS, gpu_count=1), tmp_path) as search:
        assert "cannot use the GPU" in search.wait_for_exit(1)
    assert not read_records(tmp_path / "run", "end")


def test_hung_trial_is_retried_and_repeatedly_crashing_trial_fails(tmp_path):
    write_space(tmp_path / "space.yaml", trials=3)
    injected_failures = json.dumps({"trial-0 1": "hang"} | {f"trial-1 {attempt}": "crash" for attempt in range(1, 5)})
    with SearchProcess(
        doubles.build_command("StubRunner", *SEARCH_ARGS),
        tmp_path,
        INJECTED_FAILURES=injected_failures,
        HANG_TIMEOUT="3",
        **SINGLE_CPU_ENV,
    ) as search:
        assert "its worker hung" in search.wait_for_exit()
    assert read_table(tmp_path / "run", "trials").state.tolist() == ["complete", "failed", "complete"]


def test_unsatisfiable_job_request_is_requeued(tmp_path):
    write_space(tmp_path / "space.yaml", trials=3)
    with SearchProcess(
        doubles.build_command("StubRunner", *SEARCH_ARGS), tmp_path, UNSATISFIABLE_FIRST_REQUEST="1", **SINGLE_CPU_ENV
    ) as search:
        assert "is queued again" in search.wait_for_exit()
    assert read_table(tmp_path / "run", "trials").state.tolist() == ["complete"] * 3


def test_worker_startup_error_is_reported(tmp_path):
    write_space(tmp_path / "space.yaml", space={})
    with SearchProcess(
        doubles.build_command("StubRunner", *SEARCH_ARGS), tmp_path, FAIL_ON_INIT="1", **SINGLE_CPU_ENV
    ) as search:
        assert "its worker could not start (ImportError: no module named oops)" in search.wait_for_exit(1)


def test_default_run_uses_only_loopback_and_does_not_write_to_home(tmp_path):
    require_namespaces("strace")
    write_space(tmp_path / "space.yaml", space={})
    (tmp_path / "home").mkdir()
    # An isolated network namespace, with a non-loopback address and a default route that Ray can detect.
    network_script = (
        "ip link set lo up && ip link add veth0 type veth peer name veth1 && ip addr add 198.18.0.2/24 dev veth0 && "
        'ip link set veth1 up && ip link set veth0 up && ip route add default via 198.18.0.1 && exec "$@"'
    )
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o", "trace"]
    command = ["unshare", "--net", "sh", "-c", network_script, "sh", *strace, *COMMAND, *SEARCH_ARGS]
    assert not [name for name in os.environ if name.startswith("RAY_")]
    with SearchProcess(command, tmp_path, HOME=str(tmp_path / "home"), **SINGLE_CPU_ENV) as search:
        search.wait_for_exit()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not list((tmp_path / "home").iterdir())


def test_full_disk_and_read_only_directory_are_reported_and_run_resumes(tmp_path):
    require_namespaces()
    write_space(tmp_path / "space.yaml", trials=30)
    (tmp_path / "run").mkdir()
    script = """mount -t tmpfs -o size=16k none run
        "$@"; echo "full: $?"
        mount -o remount,ro run; "$@"; echo "read-only: $?"
        mount -o remount,rw,size=20m run; "$@"; echo "writable: $?"
        cp -r run run_copy"""
    with SearchProcess(
        ["unshare", "--mount", "sh", "-c", script, "sh", *doubles.build_command("StubRunner", *SEARCH_ARGS)], tmp_path
    ) as search:
        output = search.wait_for_exit()
    assert re.search(r"No space left.*full: 1.*Read-only file system.*read-only: 2.*writable: 0", output, re.S), output
    assert "Traceback" not in output and read_table(tmp_path / "run_copy", "trials").state.tolist() == ["complete"] * 30
