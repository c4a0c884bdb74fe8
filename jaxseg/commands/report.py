"""Write one self-contained HTML page for a run or a study, or a comparison with each other and with other systems."""

import argparse
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg report", description=__doc__)
    add = parser.add_argument
    add(
        "entries",
        nargs="+",
        type=Path,
        metavar="ENTRY",
        help="a run, a study, or another system's folder of masks or CSV of scores; each is compared with the first",
    )
    add("--out", type=Path, required=True, metavar="report.html", help="the page to write")
    add("--figures", type=Path, metavar="DIR", help="also write each figure there, as PNG and PDF")
    masks = parser.add_argument_group("scoring another system's masks").add_argument
    masks("--prediction-labels", metavar="CODING", help="default: the coding recorded in each file, else the truth's")
    masks("--truth", type=Path, metavar="DIR", help="default: the label files that the runs were scored on")
    masks("--labels", metavar="CODING", help="the coding of --truth, where its files do not decide it")
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)

    from jaxseg.reporting import page, rivals, table

    options = rivals.Options(args.truth, args.labels, args.prediction_labels)
    if summary := table.summary(page.write_report(args.entries, args.out, args.figures, options)):
        print(f"{summary}\n")
    print(f"Wrote {args.out}" + (f", and its figures to {args.figures}" if args.figures else ""))
    return 0
