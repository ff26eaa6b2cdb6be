"""A head and two worker nodes run a search; one node is killed, and a third joins.

Usage, as root: python tests/cluster_scenario.py OUTPUT_DIRECTORY [TRIAL_COUNT]. The script re-executes itself in a
network namespace with no external route. Each worker node has separate namespaces, and cannot access the driver's data,
model source, cache or run directory.
"""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from processes import SearchProcess, count_records, wait_until

UNSHARE_COMMAND = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
HEAD_IP, RAY_EXECUTABLE = "198.18.0.1", str(Path(sys.executable).with_name("ray"))


def run_shell(script):
    subprocess.run(script, shell=True, check=True)


def start_node(root, node_id, **environment):
    """Killing the returned process terminates every process of the node."""
    script = (
        f"read start_signal; hostname node{node_id}; ip link set lo up; "
        f"ip addr add 198.18.0.{node_id}/24 dev nodeveth{node_id}; "
        f"ip link set nodeveth{node_id} up; mount -t tmpfs none {root}/driver; mount -t tmpfs none /dev/shm; "
        f"exec {RAY_EXECUTABLE} start --address {HEAD_IP}:6379 --node-ip-address 198.18.0.{node_id} --num-cpus 1 "
        "--object-store-memory 100000000 --block"
    )
    environment = os.environ | environment | {"XDG_CACHE_HOME": f"{root}/cache{node_id}"}
    log = (root / f"node{node_id}.log").open("w")
    node = subprocess.Popen(
        [*UNSHARE_COMMAND, "sh", "-c", script], cwd="/", env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log
    )
    wait_until(lambda: Path(f"/proc/{node.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
    run_shell(f"ip link add hostveth{node_id} type veth peer name nodeveth{node_id} netns {node.pid}")
    run_shell(f"ip link set hostveth{node_id} master switch up")
    node.stdin.close()
    return node


def have_nodes_started(root, *node_ids):
    return all("Ray runtime started" in (root / f"node{node_id}.log").read_text() for node_id in node_ids)


def run_scenario(root, trial_count):
    from support import COMMAND, SMALL_SETTINGS, read_records, read_table, write_space

    driver_directory = root / "driver"
    driver_directory.mkdir(parents=True)
    (root / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # without it, Ray queries cloud metadata
    os.environ.update(
        HOME=str(root),
        XDG_CACHE_HOME=str(driver_directory / "cache"),
        PYTHONUNBUFFERED="1",
        RAY_USAGE_STATS_ENABLED="0",
    )
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(16), RAY_health_check_period_ms="1000")
    run_shell(
        f"ip link set lo up; ip link add switch type bridge; ip addr add {HEAD_IP}/24 dev switch; ip link set switch up"
    )
    run_shell("mount -t tmpfs none /dev/shm; hostname localhost")
    run_shell(
        f"{RAY_EXECUTABLE} start --head --node-ip-address {HEAD_IP} --num-cpus 0 --include-dashboard false "
        f"--object-store-memory 100000000 --temp-dir /dev/shm/ray >{root}/head.log 2>&1"
    )
    first_node, _second_node = start_node(root, 2), start_node(root, 3)
    wait_until(lambda: have_nodes_started(root, 2, 3))
    (driver_directory / "custom_model.py").write_text(
        "from msa_search.models.misa.misa_gmc import MisaGmc\nclass CustomModel(MisaGmc): pass\n"
    )
    fixed = SMALL_SETTINGS["misa_gmc"] | {"train.max_epochs": 12, "train.batch_size": 2, "train.accumulate": 1}
    write_space(
        driver_directory / "space.yaml", "custom_model:CustomModel", trials=trial_count, prune=False, fixed=fixed
    )
    options = f"--space space.yaml --out run --confirm 1 --seeds 1,11 --address {HEAD_IP}:6379"
    command = [*COMMAND, *options.split()]

    with SearchProcess(command, driver_directory) as search:
        search.wait_until(
            lambda: (
                count_records(driver_directory / "run", "end") >= 2
                and list(root.glob("cache2/msa-search/encoders/[!.]*"))
            )
        )
        first_node.kill()
        _third_node = start_node(root, 4)
        assert search.driver.wait(600) == 0, search.log_path.read_text()
    output = search.log_path.read_text()
    print(output)
    assert "node2 (198.18.0.2) left" in output and "node4 (198.18.0.4) joined" in output
    assert read_table(driver_directory / "run", "trials").state.tolist() == ["complete"] * trial_count
    assert not read_records(driver_directory / "run", "crash")
    assert max(record["attempt"] for record in read_records(driver_directory / "run", "start")) > 1
    for node_id in (2, 3, 4):
        assert len(list(root.glob(f"cache{node_id}/msa-search/*/[!.]*"))) == 3  # data, encoder and model, once each
    subprocess.run([*COMMAND, "predict", "run", "--data", "small.pkl"], cwd=driver_directory, check=True)

    with SearchProcess(command, driver_directory, RAY_AUTH_TOKEN="wrong") as search:
        assert "token" in search.wait_for_exit(2)
    import msa_search.search

    other_release = root / "other/msa_search"
    for package in ("data", "models", "search", "reports"):
        shutil.copytree(Path(msa_search.search.__file__).parent.parent / package, other_release / package)
    (other_release / "__init__.py").touch()
    (other_release / "models/extra.py").write_text("# another release\n")
    _mismatched_node = start_node(root, 5, PYTHONPATH=str(other_release.parent))
    wait_until(lambda: have_nodes_started(root, 5))
    with SearchProcess(command, driver_directory) as search:
        assert "node5 (198.18.0.5) has msa-search" in search.wait_for_exit(2)
    print("The scenario passed.")


if __name__ == "__main__":
    if os.getpid() != 1:
        os.execvp("unshare", [*UNSHARE_COMMAND, sys.executable, *sys.argv])
    run_scenario(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else 40)
