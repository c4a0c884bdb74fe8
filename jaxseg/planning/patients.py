"""Which cases are of one patient."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxseg.data.cases import Case, with_one_spelling
from jaxseg.data.identity import Gallery


def join(cases: Sequence[Case], signatures: Mapping[str, str]) -> tuple[list[Case], list[str]]:
    """The cases, with one `patient` for all that share a name or a scan; and a sentence on each group found by scan.

    `signatures` are by case id. A group takes the first of its names in sorted order.
    """
    cases = with_one_spelling(cases)
    holders: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        holders[signatures.get(case.id, "")].append(case)
    scans = list(holders)
    gallery, aliases, twins = Gallery(scans), {case.patient: {case.patient} for case in cases}, set()
    for scan in scans:
        copies = {(case.id, case.patient) for index in gallery.copies(scan) for case in holders[scans[index]]}
        if len(names := {patient for _, patient in copies}) > 1:
            merged = names.union(*(aliases[name] for name in names))
            aliases |= dict.fromkeys(merged, merged)
            twins |= copies
    name_of = {name: min(group) for name, group in aliases.items()}
    groups = defaultdict(list)
    for case_id, patient in sorted(twins):
        groups[name_of[patient]].append(case_id)
    notes = [
        f"{', '.join(ids[:-1])} and {ids[-1]} hold copies of a scan, so they count as one patient, {name}"
        for name, ids in sorted(groups.items())
    ]
    return [replace(case, patient=name_of[case.patient]) for case in cases], notes
