"""`jaxseg NAME ...` runs the same code as `python -m jaxseg.NAME ...`."""

import argparse

from jaxseg.commands import cli

COMMANDS = {
    "train": "train a model on a folder of scans",
    "predict": "segment scans with a trained model",
    "evaluate": "score predictions against the truth",
    "check": "describe a data set and list its problems",
    "study": "train several configs on the same splits and compare them",
    "report": "write one HTML page for a run or a comparison",
    "export": "write a model as ONNX, for use without JAX",
    "benchmark": "measure throughput on this machine's devices",
}


def _dispatch() -> int:
    parser = argparse.ArgumentParser(
        prog="jaxseg",
        description="3D brain-lesion segmentation. For research, not for clinical use.",
        epilog="\n".join(f"  {name:<11}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see jaxseg COMMAND --help")
    args = parser.parse_args()
    return cli.main_of(args.command)(args.arguments)


def main() -> None:
    cli.run(_dispatch)


if __name__ == "__main__":
    main()
