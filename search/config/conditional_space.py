"""Turns draws from a space into valid trials: detects conflicts and removes inactive settings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from random import Random

from pydantic import ValidationError

from msa_search.data.errors import ErrorList
from msa_search.data.formatting import format_value
from msa_search.models.settings import Facts, Settings, Value, Values
from msa_search.search.config.space import Dimension, get_value_at

_PROBE_COUNT, _REPAIR_ROUNDS = 200, 8
Draw = dict[str, Value]


@dataclass(frozen=True)
class ConditionalSpace:
    settings: type[Settings]
    baseline: Values
    space: Mapping[str, Dimension]
    facts: Facts

    def build_settings(self, draw: Values) -> Settings:
        return self.settings.from_values({**self.baseline, **draw})

    def find_inactive(self, draw: Values) -> Mapping[str, str]:
        try:
            return self.build_settings(draw).switched_off(self.facts)
        except ValidationError:  # reported by `find_conflicts`
            return {}

    def select_active(self, draw: Values) -> Draw:
        inactive = self.find_inactive(draw)
        return {name: draw[name] for name in self.space if name in draw and name not in inactive}

    def get_baseline_draw(self) -> Draw:
        return self.select_active(self.baseline)

    def find_conflicts(self, draw: Values) -> list[str]:
        try:
            return self.build_settings(self.select_active(draw)).conflicts(self.facts)
        except ValidationError as error:  # from a validator in a custom model's settings
            return [detail["msg"] for detail in error.errors()]

    def sample_uniformly(self, random: Random) -> Iterator[Draw]:
        while True:
            yield {name: get_value_at(self.space[name], random.random()) for name in sorted(self.space)}

    def repair_conflicts(self, draw: Draw, random: Random) -> Draw:
        """Resample only the conflicting settings of `draw`. The result may still have a conflict."""
        conflict_count = len(self.find_conflicts(draw))
        for resampled in islice(self.sample_uniformly(random), _REPAIR_ROUNDS):
            for name in resampled:
                candidate = draw | {name: resampled[name]}
                if (
                    conflict_count
                    and (candidate_conflict_count := len(self.find_conflicts(candidate))) < conflict_count
                ):
                    draw, conflict_count = candidate, candidate_conflict_count
        return draw

    def sample_valid_configs(self, location: str, errors: ErrorList) -> list[Settings]:
        """Valid configurations sampled uniformly, including at least one for each valid categorical choice."""
        probes = list(islice(self.sample_uniformly(Random(0)), _PROBE_COUNT if self.space else 1))
        valid_draws = [draw for draw in probes if not self.find_conflicts(draw)]
        if not valid_draws:
            errors += [
                f"{location}: no draw from the space can be trained: {conflict}"
                for conflict in self.find_conflicts(probes[0])
            ]
            return []
        for name, dimension in self.space.items():
            for choice in dimension if isinstance(dimension, list) else []:
                candidates = ({**draw, name: choice} for draw in [*valid_draws, *probes])
                if valid_draw := next((draw for draw in candidates if not self.find_conflicts(draw)), None):
                    valid_draws.append(valid_draw)
                else:
                    conflict = self.find_conflicts({**valid_draws[0], name: choice})[0]
                    errors.append(f"{location}: no trial can have {name} = {format_value(choice)}: {conflict}")
        return [self.build_settings(self.select_active(draw)) for draw in valid_draws]
