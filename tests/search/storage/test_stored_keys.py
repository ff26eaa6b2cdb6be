"""The record classes ignore unknown keys, so renaming a field would silently drop its value from stored runs."""

import json

import pytest
from pydantic import TypeAdapter

from msa_search.search.storage.ledger import read_run
from msa_search.search.storage.records import Record
from support import ROOT

RUN_DIRECTORIES = sorted((ROOT / "tests" / "fixtures").glob("format-*/run"))
RECORD_ADAPTER = TypeAdapter(Record)


def find_lost_paths(stored, loaded, path=()):
    """The path of each value in `stored`, at any depth, that is missing or different in `loaded`."""
    if isinstance(stored, dict) and isinstance(loaded, dict):
        for key, value in stored.items():
            yield from find_lost_paths(value, loaded[key], (*path, key)) if key in loaded else [(*path, key)]
    elif isinstance(stored, list) and isinstance(loaded, list) and len(stored) == len(loaded):
        for index, items in enumerate(zip(stored, loaded, strict=True)):
            yield from find_lost_paths(*items, (*path, index))
    elif stored != loaded:
        yield path


def read_lines(run_directory):
    return (run_directory / "ledger.jsonl").read_text().splitlines()


def test_fixtures_are_found():
    assert len(RUN_DIRECTORIES) >= 2


@pytest.mark.parametrize("run_directory", RUN_DIRECTORIES, ids=lambda path: path.parent.name)
def test_every_stored_key_survives_a_round_trip(run_directory):
    lines = read_lines(run_directory)
    records = [read_run(run_directory).header, *map(RECORD_ADAPTER.validate_json, lines[1:])]
    lost_paths = {
        (record.type, *path)
        for line, record in zip(lines, records, strict=True)
        for path in find_lost_paths(json.loads(line), json.loads(record.model_dump_json()))
    }
    assert lost_paths - {("run", "format")} == set()  # migration updates the format number


def test_unknown_nested_key_is_detected():
    stored = json.loads(read_lines(RUN_DIRECTORIES[0])[1])
    stored["goal"]["renamed"] = 1
    loaded = json.loads(RECORD_ADAPTER.validate_python(stored).model_dump_json())
    assert list(find_lost_paths(stored, loaded)) == [("goal", "renamed")]
