"""Writes docs/settings.md from the models' settings."""

from typing import get_args

from msa_search.data.formatting import format_value
from msa_search.models.registry import MODELS
from support import ROOT

PAGE_PATH = ROOT / "docs/settings.md"
INTRODUCTION = """# Settings

Every setting can be fixed or searched in a [space file](spaces.md), or given with `--set`. The default is the paper's
value for CMU-MOSI, and the presets that differ follow it. `none` is for
[data without a preset](models.md#data-without-a-preset). This page is generated from the code.
"""
VG_TPT_NOTE = (
    "MoCo and GMC apply only with `regulariser.enabled`. The encoder is frozen, so `train.encoder_lr` is unused."
)


def render_section(model):
    lines = ["| Setting | Default | Meaning |", "|---|---|---|"]
    defaults = model.Settings().flatten()
    for name, field in model.Settings.get_fields().items():
        presets = {preset: model.get_preset_values(preset) for preset in ("mosei", "sims", "demo")} | {
            "none": model.get_preset_values(None)
        }
        preset_values = [
            f"; {preset} `{format_value(values[name])}`" for preset, values in presets.items() if name in values
        ]
        choices = (
            f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
            if get_args(field.annotation)
            else ""
        )
        lines.append(
            f"| `{name}` | `{format_value(defaults[name])}`{''.join(preset_values)} | {field.description}{choices} |"
        )
    return "\n".join(lines)


def render_page():
    misa_values = ", ".join(
        f"`{name}: {format_value(value)}`" for name, value in MODELS["misa"].presets["mosi"].items()
    )
    parts = [
        INTRODUCTION.strip(),
        "## misa_gmc",
        render_section(MODELS["misa_gmc"]),
        "## misa",
        f"Those of `misa_gmc`, with {misa_values}.",
    ]
    return "\n\n".join([*parts, "## vg_tpt", VG_TPT_NOTE, render_section(MODELS["vg_tpt"])]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
