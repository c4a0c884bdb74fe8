"""Write a trained model as one ONNX file, for use without JAX."""

import argparse
import os
from pathlib import Path

from jaxseg.errors import UserError, extra, require


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxseg export", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or its model folder")
    parser.add_argument("--out", type=Path, required=True, metavar="model.onnx", help="the file to write")
    parser.add_argument("--config", action="append", default=[], help="the config that defines a network of your own")
    args = parser.parse_args(argv)
    require(args.out.suffix == ".onnx", f"{args.out}: --out must name a file that ends in .onnx")

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or ONNX Runtime reports its use to Microsoft.
    with extra("export", "export"):
        from jaxseg.inference.exported import to_onnx
    from jaxseg import config
    from jaxseg.data.files import atomic
    from jaxseg.storage import models, studies

    run, *others = studies.members([args.run])
    require(not others, f"{args.run} has {1 + len(others)} models, and a file holds one; export each, such as {run}")
    model = models.load(run, [config.load(name) for name in args.config])
    try:
        contents = to_onnx(model)
    except UserError as error:
        raise UserError(f"{args.run}: {error}") from error
    with atomic(args.out) as path:
        path.write_bytes(contents)
    print(f"Wrote {args.out}: from {', '.join(model.task.channels)} to {', '.join(model.task.coding.classes)}")
    return 0
