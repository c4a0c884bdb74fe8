"""Score predictions against the truth, paired by case id."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from jaxseg.errors import UserError
from jaxseg.metrics.cohorts import COHORTS, cohorts_by_id


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg evaluate", description=__doc__)
    parser.add_argument("predictions", type=Path, metavar="PREDICTIONS", help="a folder of <case>.nii.gz files")
    parser.add_argument("truth", type=Path, metavar="TRUTH", help="a data set, a manifest or a folder of label files")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="scores.csv", help="the confusion matrix is written beside it"
    )
    parser.add_argument(
        "--labels", metavar="CODING", help="the truth's coding, such as brats2017, brats2023 or decathlon"
    )
    parser.add_argument(
        "--prediction-labels", metavar="CODING", help="default: the coding recorded in each file, else the truth's"
    )
    parser.add_argument(
        "--lesionwise",
        nargs="?",
        const=True,
        type=str.upper,
        choices=COHORTS,
        metavar="COHORT",
        help=f"add BraTS 2023's lesion-wise scores, for {', '.join(COHORTS)} (default: from each case id, else GLI)",
    )
    return parser


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    for out in outputs:
        if out.exists() and any(out.samefile(path) for path in inputs):
            raise UserError(f"{out} is an input, and would be overwritten; choose another --out")
        # The ending keeps --out off the data set's other files, such as its scans.
        if out.suffix.lower() != ".csv" or out.is_dir():
            raise UserError(f"{out}: --out must name a .csv file")


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)

    import numpy as np

    from jaxseg.data import codings
    from jaxseg.data.layouts import find_truths
    from jaxseg.metrics import tables
    from jaxseg.metrics.overlap import row_shares
    from jaxseg.metrics.pairs import pair_up, score_pairs

    truths, coding = find_truths(args.truth, args.labels)
    pairs, unpaired = pair_up(args.predictions, truths)
    confusion_path = args.out.parent / f"{args.out.stem}_confusion.csv"
    _check_outputs([args.out, confusion_path], [args.truth, *truths.values(), *(pair.prediction for pair in pairs)])
    if args.lesionwise is True:
        cohorts = cohorts_by_id(truths, coding.name)
    else:
        cohorts = dict.fromkeys(truths, args.lesionwise) if args.lesionwise else {}
    prediction_coding = codings.named(args.prediction_labels) if args.prediction_labels else None
    if unpaired:
        print(f"warning: no truth for {len(unpaired)} of the files, such as {unpaired[0]}", file=sys.stderr)

    scored = score_pairs(pairs, coding, prediction_coding=prediction_coding, cohorts=cohorts)
    cases = {pair.case: pair.scores for pair in scored}
    confusion = np.sum([scores.confusion for scores in cases.values()], axis=0)
    tables.write_csv(args.out, tables.case_table(cases))
    tables.write_csv(confusion_path, tables.confusion_table(confusion, coding.classes))

    print(f"Truth: {codings.describe(coding)}")
    for used, count in Counter(pair.prediction_coding for pair in scored).items():
        print(f"Predictions: {codings.describe(used)} in {count} of {len(cases)}")
    for cohort, count in Counter(cohorts.values()).items():
        print(f"Lesion-wise: BraTS 2023 {cohort} in {count} of {len(cases)}")
    print("\nMeans over cases; distances in mm")
    print(tables.as_text(tables.mean_table(list(cases.values()))))
    print("\nShare of each true class (rows) by predicted class")
    print(tables.as_text(tables.confusion_table(row_shares(confusion), coding.classes)))
    print(f"\nWrote {args.out} and {confusion_path}")
    return 0
