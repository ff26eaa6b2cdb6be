import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from msa_search.models.registry import find_model
from msa_search.search.executor.worker.staging import stage_model
from support import COMMAND, read_code_blocks, read_table, write_space, write_table

EXAMPLE_SOURCE = read_code_blocks("custom-models.md", "python")[0]
SEARCH_ARGS = ["--trials", 2, "--confirm", 1, "--seeds", "1,11", "--out", "run"]


@pytest.fixture(autouse=True)
def isolated_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write_model(*edits, path="gated_mean.py"):
    text = EXAMPLE_SOURCE
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return write_space(model=f"{path.removesuffix('.py').replace('/', '.')}:GatedMean")


def test_documented_example_trains_with_searched_settings(msa):
    assert len(EXAMPLE_SOURCE.splitlines()) < 60
    write_model()
    space = {"mix.width": [64, 8], "mix.penalty": [0.01, 10.0]}
    msa("--space", write_space(model="gated_mean:GatedMean", space=space, prune=False), "--out", "run", "--confirm", 0)
    trials = read_table("run", "trials").set_index("trial")
    assert trials.state.tolist() == ["complete"] * 4
    assert trials.valid_mae.is_unique  # the trials share train.seed, so an ignored setting gives equal scores
    trials["final_gate_loss"] = read_table("run", "epochs").groupby("trial").loss_gate.last()
    gate_losses = trials.pivot(index="mix.width", columns="mix.penalty", values="final_gate_loss")
    assert (gate_losses[10.0] < gate_losses[0.01]).all()


def test_custom_model_supports_search_confirm_ablate_and_predict(msa):
    variants_method = (
        "    @classmethod\n    def variants(cls, facts):\n"
        "        return [Variant('Parts', 'Narrow', {'mix.width': 4})]\n\n    def forward"
    )
    space = write_model(
        ("    def forward", variants_method), ("import Batch,", "import Variant, Batch,"), path="models/custom_model.py"
    )
    msa("--space", space, *SEARCH_ARGS)
    msa("ablate", "run")
    msa("predict", "run", "--data", "small.pkl", "--no-ensemble")
    assert read_table("run", "epochs").loss_gate.notna().all()
    assert set(read_table("run", "ablations").variant) == {"Narrow"}
    assert "Gated mean" in Path("run/report.html").read_text()
    stored = read_table("run", "predictions").query("variant.isna() and split == 'valid'")
    best_trial, best_seed = (
        stored.assign(error=(stored.label - stored.prediction).abs()).groupby(["trial", "seed"]).error.mean().idxmin()
    )
    actual = pd.read_parquet("predictions.parquet").set_index("id").prediction
    stored = stored.query(f"trial == {best_trial} and seed == {best_seed}")
    assert actual[stored.id].tolist() == pytest.approx(stored.prediction.tolist(), abs=1e-3)


def test_changed_source_is_rejected_and_status_and_report_do_not_import_it(msa):
    Path("lab").mkdir()
    Path("lab/sizes.py").write_text("WIDTH = 8\n")
    space = write_model(("import torch\n", "import torch\nfrom .sizes import WIDTH\n"), path="lab/custom_model.py")
    msa("--space", space, *SEARCH_ARGS)
    Path("lab/sizes.py").write_text("WIDTH = 128\n")
    assert "the content of lab/sizes.py" in msa("--resume", "run", expect=2).err
    assert "lab/sizes.py has changed" in msa("predict", "run", "--data", "small.pkl", expect=2).err
    Path("lab/custom_model.py").write_text("raise SystemExit('imported')")
    for command in ("status", "report"):
        subprocess.run([*COMMAND, command, "run"], check=True)
    shutil.copytree("run/source", ".", dirs_exist_ok=True)
    msa("--resume", "run", "--trials", 3, "--confirm", 0)
    assert len(read_table("run", "trials")) == 3


def test_code_is_never_imported_from_run_directory(msa, monkeypatch):
    msa("--space", write_model(), *SEARCH_ARGS)
    Path("run/source/gated_mean.py").write_text("raise SystemExit('imported')")
    ledger_path = Path("run/ledger.jsonl")
    monkeypatch.chdir("run/source")
    for space_options in ([], ["--space", "../../space.yaml"]):
        assert "no code is run" in msa("--resume", "..", *space_options, expect=2).err
    monkeypatch.chdir("../..")
    ledger_path.write_text(ledger_path.read_text().replace("gated_mean:", "run.source.gated_mean:"))
    for command in (["--resume", "run"], ["ablate", "run"], ["predict", "run", "--data", "small.pkl"]):
        assert "no code is run" in msa(*command, expect=2).err


def test_run_directory_containing_model_source_is_rejected(msa):
    assert "contains the model's source" in msa("--space", write_model(), "--out", ".", expect=2).err


def test_batch_norm_aliased_encoder_and_validator_are_supported(msa):
    validator = (
        "    @field_validator('width')\n    @classmethod\n    def require_even(cls, width):\n"
        "        assert width % 2 == 0\n        return width\n\n\nclass MixSettings"
    )
    write_model(
        ("nn.ReLU(),", "nn.BatchNorm1d(width),"),
        ("self.encoder = ", "self.encoder_alias = self.encoder = "),
        ("import torch\n", "import torch\nfrom pydantic import field_validator\n"),
        ("\n\nclass MixSettings", validator),
    )
    space = {"mix.width": {"low": 3, "high": 12}}
    msa(
        "--space",
        write_space(model="gated_mean:GatedMean", space=space, fixed={"train.batch_size": 8}),
        *SEARCH_ARGS,
    )
    trials = read_table("run", "trials")
    assert trials.valid_mae.notna().all() and (trials["mix.width"] % 2 == 0).all()


def test_subclass_forward_override_is_used_in_training(msa):
    Path("custom_model.py").write_text(
        "from msa_search.models.api import Loss, Output\nfrom msa_search.models.misa.misa_gmc import MisaGmc\n"
        "class CustomModel(MisaGmc):\n    def forward(self, batch):\n"
        "        prediction = super().forward(batch).prediction\n"
        "        return Output(prediction, {'clips': Loss(prediction.new_tensor(len(batch)), 0.0)})\n"
    )
    msa("--space", write_space(model="custom_model:CustomModel"), "--out", "run", "--trials", 1, "--confirm", 0)
    assert read_table("run", "epochs").loss_clips[0] == pytest.approx((16**2 + 16**2 + 9**2) / 41)


def test_model_source_is_staged_when_missing_on_node(msa):
    write_model(path="lab/custom_model.py")
    model = find_model("lab.custom_model:GatedMean")
    assert stage_model(model) is model
    shutil.rmtree("lab")
    assert stage_model(model).load().title == "Gated mean"


def test_installed_model_fingerprints_exclude_other_packages(msa, tmp_path):
    write_model(("import torch\n", "import torch\nimport other\n"), path="site/lab/custom_model.py")
    Path("site/other.py").touch()
    Path("site/lab/__init__.py").touch()
    sys.modules.pop("lab", None)
    sys.path.insert(0, str(tmp_path / "site"))
    assert list(find_model("lab.custom_model:GatedMean").fingerprints) == ["lab/__init__.py", "lab/custom_model.py"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class GatedMean(", "class GatedMeans(", "has no GatedMean"),
        ("GatedMean(Model)", "GatedMean(nn.Module)", "not a subclass of Model"),
        ("import torch\n", "import torch(\n", "cannot be read as Python"),
        ("import torch\n", "import torch, absent\n", "No module named 'absent', at .*gated_mean.py:1"),
        ("def forward", "def run", "no forward method"),
        ("MixSettings(Settings)", "MixSettings(Group)", "not a subclass of Settings"),
        ("    mix: Mix = Mix()", "    width: int = 3", "Settings.width is not a group"),
        ("penalty: float = 0.01", "penalty: list = []", "mix.penalty must"),
        ('"train.max_epochs": 8', '"train.epochs": 8', "did you mean train.max_epochs"),
        ("settings: MixSettings, setup: Setup", "settings", "failed when built from"),
        ("self.head(code).squeeze(1)", "self.head(code)", r"shape \(3, 1\); give the shape \(3,\)"),
        ('title = "Gated mean"', "heat_map = 'Gates'", "its heat_map a tuple"),
        ("Mix = Mix()", "Mix = Mix()\n    def conflicts(self, facts): pass", "conflicts returned a NoneType"),
        ("import torch\n", "raise SystemExit(2)\n", "cannot be imported: SystemExit"),
        (
            "    def forward",
            "    def start_epoch(self, epoch): self.head[0] = nn.LeakyReLU(epoch - 1.0)\n    def forward",
            "predicts differently once saved",
        ),
        ("return Output(", "return (", "forward returned a tuple"),
        ("Loss(gate.mean(), self.mix.penalty)", "gate.mean()", "the loss gate is a tensor"),
        ("nn.Linear(width, 1)\n", "nn.Linear(5, 1)\n", r"in a training step: .*gated_mean.py:\d+"),
        ("self.head(code)", "self.head(code - code.mean(0))", "alone, and .* in a batch"),
        ("frames.values.sum(1) / frames.lengths.clamp(min=1)[:, None]", "frames.values.mean(1)", "mask the padding"),
        ("gate.mean()", "batch.labels.mean()", "on clips without labels"),
        ("self.head(code)", "self.head(code + torch.randn(1))", "predicts differently once saved"),
    ],
)
def test_interface_violation_is_reported_before_run_starts(msa, old, new, message):
    space = write_model((old, new))
    assert re.search(message, msa("check", "--space", space, expect=2).err)
    assert re.search(message, msa("--space", space, "--out", "run", expect=2).err)
    assert not any(path.stat().st_size for path in Path().glob("run/*"))


def test_missing_module_error_includes_space_file_line(msa):
    write_table("small.csv")
    error = msa("--space", write_space(model="absent.own:Own", data="small.csv"), expect=2).err
    assert "space.yaml:2" in error and "no absent/own.py" in error


def test_check_traces_model_that_declares_cuda_graph_support(msa):
    declaration = ('title = "Gated mean"', "supports_cuda_graphs = True")
    assert "No errors found." in msa("check", "--space", write_model(declaration)).out
    branch = ("        return Output(", "        if gate.mean() > 2:\n            code = -code\n        return Output(")
    error = msa("check", "--space", write_model(declaration, branch), expect=2).err
    assert re.search(r"declares supports_cuda_graphs, but .* synchronizes with the host .*gated_mean.py:\d+", error)
