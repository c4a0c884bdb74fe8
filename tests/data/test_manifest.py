import csv
import random

import pytest

from jaxseg.data.layouts import discover, find_dataset
from jaxseg.errors import UserError
from tests.data import scans

PLAIN = "case,patient,label,FLAIR,swi\n007,Zoë,my scans/m.nii,my scans/a.nii,my scans/b.nii\n"


@pytest.fixture
def manifest(tmp_path):
    channels, classes = scans.head()
    for name, volume in {"a": channels["flair"], "b": channels["t1"], "m": classes.clip(0, 1)}.items():
        scans.save(tmp_path / f"my scans/{name}.nii", volume)

    def read(text, encoding="utf-8"):
        (tmp_path / "cases.csv").write_bytes(text.encode(encoding))
        return find_dataset(tmp_path / "cases.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , ").replace("case", "Case"),
        "Stroke study,,,,\n\n" + PLAIN.replace("\n", ",,\n") + ",,,,\n\n",
        PLAIN.replace("/", "\\"),
        PLAIN.replace("swi\n", "swi,notes\n").replace("b.nii\n", 'b.nii,"moved; twice, sadly"\n'),
    ],
)
def test_as_spreadsheets_save_it(manifest, tmp_path, text):
    dataset = manifest(text)
    (case,) = dataset.cases
    assert (case.id, case.patient, dataset.channels, dataset.coding.name) == ("007", "Zoë", ("flair", "swi"), "binary")
    assert case.files == tuple(tmp_path / f"my scans/{name}.nii" for name in "abm")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAIN.replace("007", "../007"), "line 2.*cannot name a file"),
        (PLAIN.replace("007", ""), "line 2.*cannot name a file"),
        (PLAIN + PLAIN.splitlines()[1], "same id"),
        (PLAIN.replace("case", "id"), "column called case"),
        (PLAIN.replace("swi", "t2f"), "more than one column is called flair"),
        (PLAIN.replace(",swi", ""), "b.nii is in a column that has no name"),
        (PLAIN.replace("my scans/a.nii", ""), "007.*no flair channel"),
        (PLAIN.replace("b.nii", "a.nii"), "one file in two columns"),
        (PLAIN.replace("m.nii", "gone.nii"), "gone.nii: no such file"),
        (PLAIN.splitlines()[0], "no cases"),
    ],
)
def test_mistakes_are_named(manifest, text, cause):
    with pytest.raises(UserError, match=cause):
        manifest(text)


def test_another_encoding_is_not_guessed(manifest):
    with pytest.raises(UserError, match="CSV UTF-8"):
        manifest(PLAIN, "cp1252")


def test_any_table_is_read_back_whatever_its_order_and_quoting(tmp_path):
    rng = random.Random(0)
    for _ in range(30):
        ids = {"".join(rng.choices("ab7é,; '", k=5)).strip() + "x" for _ in range(4)}
        rows = [{"case": name, "CT": f"{name}/c.nii", "swi": f"{name}/s.nii.gz", "age": "7"} for name in sorted(ids)]
        with (tmp_path / "cases.csv").open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as file:
            style = {"delimiter": rng.choice(",;\t"), "quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
            writer = csv.DictWriter(file, rng.sample(list(rows[0]), 4), **style)
            writer.writeheader()
            writer.writerows(rng.sample(rows, len(rows)))
        dataset = discover(tmp_path / "cases.csv", labelled=False)
        expected = [(row["case"], {"ct": tmp_path / row["CT"], "swi": tmp_path / row["swi"]}) for row in rows]
        assert [(case.id, case.channels) for case in dataset.cases] == expected
        assert dataset.normalisations == {"ct": "ct"}


def test_patients_are_one_whatever_their_letter_case_and_spacing(manifest):
    row = PLAIN.splitlines()[1].removeprefix("007,Zoë")
    names = ["Zoë Ng 1", "ZOË  NG1", "zoe\u0308_ng\xa01", "Zoë Ng 11"]
    dataset = manifest("\n".join([PLAIN.splitlines()[0], *(f"{n},{name}{row}" for n, name in enumerate(names))]))
    assert [case.patient for case in dataset.cases] == [names[0]] * 3 + [names[3]]
