"""Names that users' programs and stored files depend on. A rename must not change any of them."""

import inspect
import json
from dataclasses import fields
from operator import attrgetter
from pathlib import Path

import pytest
import typer

import dbrefocus
from dbrefocus.bench.frames import BenchCase
from dbrefocus.bench.machine import RooflineLimits
from dbrefocus.cli import COMMAND_SUMMARIES, build_application
from dbrefocus.engine.flow.domain import Domain
from dbrefocus.evaluation.protocol import EvaluationProtocol, ExperimentCase
from dbrefocus.export.spec import GraphSpec
from dbrefocus.network.architecture import Architecture
from dbrefocus.training.presets import Recipe

EXPECTED = json.loads(Path(__file__).with_name("stored").joinpath("public_names.json").read_text())
STORED_DATACLASSES = {
    "architecture": Architecture,
    "bench case": BenchCase,
    "bench limits": RooflineLimits,
    "calibration": dbrefocus.Calibration,
    "evaluation case": ExperimentCase,
    "evaluation protocol": EvaluationProtocol,
    "export": GraphSpec,
    "flow domain": Domain,
    "recipe": Recipe,
}


def list_command_options(name):
    command = typer.main.get_command(build_application()).commands[name]
    return sorted(option for item in command.params for option in item.opts + item.secondary_opts)


@pytest.mark.parametrize("name", COMMAND_SUMMARIES)
def test_command_keeps_its_options(name):
    assert set(list_command_options(name)) >= set(EXPECTED["options"][name])


@pytest.mark.parametrize("name", STORED_DATACLASSES)
def test_stored_dataclass_keeps_its_field_names(name):
    assert [field.name for field in fields(STORED_DATACLASSES[name])] == EXPECTED["fields"][name]


@pytest.mark.parametrize("name", EXPECTED["parameters"])
def test_public_callable_keeps_its_parameter_names(name):
    expected = EXPECTED["parameters"][name]
    assert (
        list(inspect.signature(attrgetter(name)(dbrefocus)).parameters)[: len(expected)] == expected
    )
