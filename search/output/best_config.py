"""best.yaml: a space file that trains only the winner or, before a verdict, the top-ranked trial."""

import io

from ruamel.yaml import YAML

from msa_search.data.filesystem import write_text
from msa_search.data.formatting import METRIC_TITLES, format_count, format_score
from msa_search.search.config.options import NO_PRESET
from msa_search.search.storage.run_state import RunState


def write_best_config(run: RunState) -> None:
    config, verdict, job = run.config, run.verdict, run.best_trial
    if job is None:
        return
    if verdict:
        score = run.get_confirmed_score(job.trial, verdict.seeds)
        status = f"the confirmed winner of {format_count(verdict.trials, 'trial')}"
        seeds = ", ".join(map(str, verdict.seeds))
        detail = f"the mean over seeds {seeds}. Weights: weights/trial-{job.trial}-seed-*"
    else:
        score = job.score
        status, detail = "the top-ranked trial, provisional and not confirmed over seeds", "from the search's one seed"
        if job.state == "pruned":
            status += " (pruned before its last epoch)"
    content: dict[str, object] = {"model": config.model, "metric": config.metric}
    if not config.data.generated:
        content |= {"data": run.session.data} | {"preset": config.preset or NO_PRESET}
        content |= run.session.read_options.model_dump(exclude_defaults=True)
    # Every setting is written, so the file does not depend on a later release's presets. Searched ones come first.
    values = run.get_settings(job)
    content["fixed"] = {
        name: run.session.moved.get(str(values[name]), values[name]) for name in [*job.settings, *values]
    }
    yaml, body = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(content, body)
    data_suffix = " of the generated demo set" if config.data.generated else ""
    comments = [
        f"{config.get_model_title(values)}, trial {job.trial}{data_suffix}: {status}.",
        f"Validation {METRIC_TITLES[config.metric]} {format_score(config.metric, score, digits=4)}, {detail}.",
        f"The last digits depend on the processor and on the threads per trial, here {run.session.threads}.",
        *([f"It was trained in {job.environment.precision}."] if job.environment else []),
    ]
    write_text(run.directory / "best.yaml", "".join(f"# {line}\n" for line in comments) + body.getvalue())
