"""Score predictions against the truth, paired by case id."""

import argparse
import logging
from collections import Counter
from pathlib import Path

from jaxseg.errors import UserError
from jaxseg.metrics.cohorts import COHORTS, choose_cohorts

_COLUMNS = 5
"""Of means, side by side in a terminal."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg evaluate", description=__doc__)
    add = parser.add_argument
    add("predictions", type=Path, metavar="PREDICTIONS", help="a folder of <case>.nii.gz files")
    add("truth", type=Path, metavar="TRUTH", help="a data set, a manifest or a folder of label files")
    add("--out", type=Path, required=True, metavar="scores.csv", help="the confusion matrix is written beside it")
    add("--subset", action="store_true", help="score the cases that have a prediction, though others have none")
    add("--labels", metavar="CODING", help="the truth's coding, such as brats2017, brats2023 or decathlon")
    add("--prediction-labels", metavar="CODING", help="default: the coding recorded in each file, else the truth's")
    add(
        "--lesionwise",
        nargs="?",
        const=True,
        type=lambda text: text.lower() if text.lower() in COHORTS else text.upper(),
        choices=COHORTS,
        metavar="RULES",
        help=f"add scores by lesion: {', '.join(COHORTS)} (default: each BraTS case's cohort, else components)",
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

    from jaxseg.data import codings
    from jaxseg.data.layouts import find_truths
    from jaxseg.metrics import tables
    from jaxseg.metrics.groups import case_table, group_by_training, mean_table
    from jaxseg.metrics.overlap import row_shares
    from jaxseg.metrics.pairs import pair_up, score_pairs

    truths, coding = find_truths(args.truth, args.labels)
    pairs, unpaired = pair_up(args.predictions, truths, subset=args.subset)
    confusion_path = args.out.parent / f"{args.out.stem}_confusion.csv"
    _check_outputs([args.out, confusion_path], [args.truth, *truths.values(), *(pair.prediction for pair in pairs)])
    if args.lesionwise is True:
        cohorts = choose_cohorts(truths, coding)
    else:
        cohorts = dict.fromkeys(truths, args.lesionwise) if args.lesionwise else {}
    prediction_coding = codings.named(args.prediction_labels) if args.prediction_labels else None
    if unpaired:
        logging.getLogger("jaxseg").warning(f"No truth for {len(unpaired)} of the files, such as {unpaired[0]}")

    scored = score_pairs(pairs, coding, prediction_coding=prediction_coding, cohorts=cohorts)
    groups = group_by_training(scored, coding)
    tables.write_csv(args.out, case_table(groups))
    tables.write_csv(confusion_path, tables.confusion_table(groups[0].confusion, coding.classes))

    if len(pairs) < len(truths):
        print(f"Subset: {len(pairs)} of the {len(truths)} cases have a prediction; the others are in no mean")
    print(f"Truth: {codings.describe(coding)}")
    for used, count in Counter(pair.prediction_coding for pair in scored).items():
        print(f"Predictions: {codings.describe(used)} in {count} of {len(scored)}")
    for cohort, count in Counter(cohorts[pair.case] for pair in pairs if cohorts).items():
        rules = "plain connected components" if cohort == "components" else f"BraTS 2023 {cohort}"
        print(f"Lesion-wise: {rules} in {count} of {len(scored)}")
    for group in groups:
        print(f"\nMeans over {group.title}; ± is the standard deviation, and distances are in mm")
        means = mean_table(group)
        for start in range(1, len(means[0]), _COLUMNS):
            print(tables.as_text([[row[0], *row[start : start + _COLUMNS]] for row in means]))
        for region, voxels in group.absent.items():
            wrong = f"{sum(voxels)} false voxels in {sum(map(bool, voxels))} of the cases"
            print(f"{region} is in none of these truths, so it has no score and is not in the overall mean: {wrong}")
    print(f"\nShare of each true class (rows) by predicted class, over {groups[0].title}")
    print(tables.as_text(tables.confusion_table(row_shares(groups[0].confusion), coding.classes)))
    print(f"\nWrote {args.out} and {confusion_path}")
    return 0
