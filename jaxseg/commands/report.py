"""Write one self-contained HTML page for a finished run, or a comparison of several."""

import argparse
from pathlib import Path


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxseg report", description=__doc__)
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="run folders; configs are compared with the first one's"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="report.html", help="the page to write")
    parser.add_argument("--figures", type=Path, metavar="DIR", help="also write each figure there, as PNG and PDF")
    args = parser.parse_args(argv)

    from jaxseg.reporting.page import write_report

    write_report(args.runs, args.out, args.figures)
    print(f"Wrote {args.out}" + (f", and its figures to {args.figures}" if args.figures else ""))
    return 0
