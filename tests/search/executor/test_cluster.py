import subprocess
import sys

from processes import require_namespaces

from support import ROOT


def test_search_tolerates_node_loss_without_shared_filesystem(tmp_path):
    require_namespaces()
    command = [sys.executable, ROOT / "tests/cluster_scenario.py", tmp_path, "14"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=420)
    assert "The scenario passed." in result.stdout, result.stdout + result.stderr
