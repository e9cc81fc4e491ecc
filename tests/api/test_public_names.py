"""What `raytrain_ocr` exports."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
import typer

import raytrain_ocr
from raytrain_ocr.cli.commands import app

FUNCTIONS = {name: name for name in ("train", "tune", "bench", "doctor", "init", "ui")} | {
    "eval": "evaluate",
    "compare": "compare",
    "predict": "predict",
    "label": "label",
    "export": "export",
    "data check": "check_data",
    "data preview": "preview_data",
    "data suspects": "find_suspects",
    "data pack": "pack_data",
    "data synth": "synth_data",
    "import config": "import_config",
    "import weights": "import_weights",
    "runs": "list_runs",
    "runs rm": "remove_run",
    "runs clean": "clean_storage",
}


def commands_of(group, prefix=""):
    for name, command in group.commands.items():
        if getattr(command, "invoke_without_command", True):
            yield prefix + name
        if hasattr(command, "commands"):
            yield from commands_of(command, f"{name} ")


def test_every_command_has_a_function():
    assert set(commands_of(typer.main.get_command(app))) == set(FUNCTIONS)


@pytest.mark.parametrize("name", FUNCTIONS.values())
def test_a_commands_function_describes_its_arguments_and_types_its_result(name):
    function = getattr(raytrain_ocr, name)
    signature = inspect.signature(function)
    assert [each for each in signature.parameters if each not in function.__doc__] == []
    assert "Any" not in str(signature.return_annotation)


def test_type_checkers_see_the_names_that_are_exported():
    tree = ast.parse(Path(raytrain_ocr.__file__).read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    homes = {name.name: line.module for line in block.body for name in line.names}
    assert sorted(homes) == raytrain_ocr.__all__
    for name, module in homes.items():
        assert getattr(raytrain_ocr, name) is pkgutil.resolve_name(f"{module}:{name}")


def test_importing_a_subpackage_replaces_no_function():
    packages = {module.name for module in pkgutil.iter_modules(raytrain_ocr.__path__)}
    assert not packages & set(raytrain_ocr.__all__)
