"""Finding and running a config file."""

import ast
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Sequence
from pathlib import Path

from jaxseg.config.overrides import override
from jaxseg.config.schema import Config
from jaxseg.errors import UserError, require

_PACKAGE = Path(__file__).parents[1]
# Inside the package once installed, beside it in a clone.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def find(name: str | Path) -> Path:
    """A bare name is the shipped config of that name, if there is one; anything else is a path."""
    path = Path(name)
    shipped = (SHIPPED / path.name).with_suffix(".py") if path.name else SHIPPED
    if str(name) == path.name and shipped.is_file():
        if path.is_file() and path.read_bytes() != shipped.read_bytes():
            raise UserError(f"{name} is both a shipped config and a file here: say ./{name} or {shipped.stem}")
        return shipped
    names = ", ".join(sorted(file.name for file in SHIPPED.glob("*.py")))
    require(path.is_file() and path.suffix == ".py", f"{name}: no such config file; the shipped ones are {names}")
    return path


def fingerprint(name: str | Path) -> str | None:
    """Of a user's config file, whose functions can change while its values do not. Comments do not count."""
    path = find(name)
    return None if path.parent == SHIPPED else f"{zlib.crc32(ast.unparse(ast.parse(path.read_bytes())).encode()):08x}"


def load(name: str | Path, assignments: Sequence[str] = ()) -> Config:
    """Run a config file, and apply `key=value` assignments to its `config`."""
    path = find(name)
    spec = importlib.util.spec_from_file_location(f"jaxseg_config_{zlib.crc32(bytes(path.resolve()))}", path)
    assert spec
    # Dataclasses resolve their annotations through sys.modules.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from error
    config = getattr(module, "config", None)
    if not isinstance(config, Config):
        raise UserError(f"{path} must assign a jaxseg.config.Config to `config`")
    return adjust(config, assignments)


def adjust(config: Config, assignments: Sequence[str]) -> Config:
    for assignment in assignments:
        config = override(config, assignment)
    config.check()
    return config
