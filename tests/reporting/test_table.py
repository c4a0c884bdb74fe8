from jaxseg.reporting.comparison import compare
from jaxseg.reporting.runs import load_run
from jaxseg.reporting.table import summary, write_comparison


def test_the_table_leaves_unknown_cells_blank_and_names_as_text(make_run, stroke, tmp_path):
    runs = [
        make_run("0", name="first", task=stroke, dice={"a": 0.5, "b": 0.7}),
        make_run("1", name="=second", task=stroke, dice={"a": 0.4}),
        make_run("2", name="unscored", task=stroke, dice={}),
    ]
    write_comparison(results := compare(list(map(load_run, runs))), tmp_path / "comparison.csv")
    assert [line.rstrip(",") for line in (tmp_path / "comparison.csv").read_text().splitlines()[1:]] == [
        "first,infarct,1,90,2,0.600000,0.500000,0.700000,0.600000",
        "'=second,infarct,1,90,1,0.400000,,,0.400000,1,-0.100000",
        "unscored,infarct,1,90",
    ]
    assert "=second minus first, paired by case region cases Dice infarct 1 -0.100" in " ".join(
        summary(results).split()
    )
