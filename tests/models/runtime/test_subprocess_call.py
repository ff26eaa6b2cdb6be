import os
from functools import partial

import pytest

from msa_search.data.errors import InputError
from msa_search.models.runtime.subprocess_call import call_in_subprocess


def test_subprocess_returns_result_and_progress(tmp_path, monkeypatch):
    (tmp_path / "child_task.py").write_text(
        "import os\ndef run_task(progress):\n    progress(1, 2)\n    return os.getpid()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    updates = []
    process_id = call_in_subprocess(__import__("child_task").run_task, lambda *update: updates.append(update))
    assert process_id != os.getpid() and updates == [(1, 2)]


def test_subprocess_exception_or_exit_raises_in_parent(tmp_path):
    with pytest.raises(FileNotFoundError):
        call_in_subprocess((tmp_path / "missing").read_text)
    with pytest.raises(InputError, match="exited with code 3"):
        call_in_subprocess(partial(os._exit, 3))
