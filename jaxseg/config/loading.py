"""Finding and running a config file."""

import importlib.util
import sys
import traceback
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jaxseg.config import fingerprints
from jaxseg.config.overrides import override
from jaxseg.config.schema import Config
from jaxseg.errors import UserError, require

_PACKAGE = Path(__file__).parents[1]
# Inside the package once installed, beside it in a clone.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_neighbours: list[str] = []
"""The modules that configs have imported from beside them."""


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


def load(name: str | Path, assignments: Sequence[str] = ()) -> Config:
    """Run a config file, and apply `key=value` assignments to its `config`."""
    path = find(name)
    spec = importlib.util.spec_from_file_location(f"jaxseg_config_{zlib.crc32(bytes(path.resolve()))}", path)
    assert spec
    # Dataclasses resolve their annotations through sys.modules.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with _importing_from(path.resolve().parent):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
            # This makes the imports that the config's functions would make later, while they can be found.
            fingerprints.of_parts(getattr(module, "config", None))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from error
    config = getattr(module, "config", None)
    if not isinstance(config, Config):
        raise UserError(f"{path} must assign a jaxseg.config.Config to `config`")
    return adjust(config, assignments)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let a config import the modules beside it, as they are now: not as an earlier config found them, or cached."""
    while _neighbours and folder != SHIPPED.resolve():
        sys.modules.pop(_neighbours.pop(), None)
    before, caching = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = caching
        for name in sys.modules.keys() - before:
            top = folder / name.partition(".")[0]
            if (top.is_dir() or top.with_suffix(".py").is_file()) and not fingerprints.is_library(name):
                _neighbours.append(name)


def release() -> str:
    """A digest that changes whenever a shipped config or a default may have."""
    files = sorted({*_PACKAGE.rglob("*.py"), *SHIPPED.glob("*.py")})
    return fingerprints.digest([zlib.crc32(file.read_bytes()) for file in files])


def adjust(config: Config, assignments: Sequence[str]) -> Config:
    for assignment in assignments:
        config = override(config, assignment)
    config.check()
    return config
