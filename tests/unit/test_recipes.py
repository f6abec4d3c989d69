"""Reading recipes, tables and host lists, and refusing bad ones."""

import csv
import io
import json

import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import assume, given
from hypothesis import strategies as st
from subjects.recipes import stage

from outlast.backends.slurm import replies, survey
from outlast.base import hostlist, taskid, text
from outlast.base.errors import OutlastError
from outlast.client.prepare import prepare
from outlast.client.sources import Invocation, WorkSource
from outlast.protocol.backend import JobPhase, Submitted
from outlast.recipe.expand.table import read_table
from outlast.recipe.syntax import document, grammar, units


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def plan(recipe, **files):
        for name, content in {"r.yaml": recipe, **files}.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        prepared = prepare(WorkSource(Invocation(["r.yaml"], cpus=4)), print)
        return [task_id for found in prepared.chosen.values() for task_id in found.ids]

    return plan


def test_matrices(plan):
    assert plan(stage("matrix: {s: {range: [1, 2]}, lr: [1e-4, 3.10]}", "exclude: [{lr: 3.10, s: 2}]")) == [
        *("t[lr=1e-4,s=1]", "t[lr=3.10,s=1]", "t[lr=1e-4,s=2]")
    ]
    assert plan(stage("matrix: [{a: [no, 007]}, {a: no}, {b: 'x y'}]")) == ["t[a=no]", "t[a=007]", 't[b="x y"]']
    assert plan(stage("matrix: {i: {lines: ids}}"), ids=b"\xef\xbb\xbf01\r\n\r\n b \r\n01") == ["t[i=01]", "t[i=b]"]
    assert plan(stage("matrix: {f: {glob: '*.wav'}}"), **{"b.wav": "", "a.wav": ""}) == ["t[f=a.wav]", "t[f=b.wav]"]
    assert plan("defaults: &d {run: x}\nstages: {t: {<<: *d}}".encode("utf-16")) == ["t"]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (stage("retrys: 1"), 'r.yaml:4: t: "retrys" is not a known key. Did you mean "retries"?'),
        (stage("cpus: 1"), 'r.yaml:4: t: "cpus" is not a known key. It belongs under `resources`.'),
        (stage("run: y"), 'r.yaml:4: "run" is given twice, here and on line 3'),
        (
            stage("resources: {time: 90}"),
            'r.yaml:4: t.resources.time: "90" could be seconds or minutes. Write 90s or 90m.',
        ),
        (stage("resources: {mem: 8X}"), "r.yaml:4: t.resources.mem:"),
        (stage("resources: {cpus: 5}"), "r.yaml:4: t.resources: a task needs 5 CPUs, but this machine has 4"),
        (stage("resources: {max_mem: 1G}"), "`max_mem` needs a `mem`"),
        (stage("matrix: {n: [1, x]}", "resources: {cpus: $n}"), 'r.yaml:5: t[n=x].resources.cpus: "x" is not a whole'),
        (stage("needs: [t]"), "r.yaml:4: t.needs: these form a cycle: t needs t"),
        (stage("needs: [tt]"), 'Did you mean "t"?'),
        (stage("profile: big"), 'there is no profile "big"'),
        (stage("matrix: {a: []}"), "r.yaml:4: t.matrix.a: this is empty"),
        (stage("matrix: {a: [1]}", "exclude: [{a: 1}]"), "r.yaml:5: t.exclude: this leaves the matrix empty"),
        (stage("matrix: {a: [1e-4]}", "exclude: [{a: 0.0001}]"), "values match as typed"),
        (stage("matrix: {PATH: [1]}"), "would shadow"),
        (stage("matrix: {a-b: [1]}"), 'as in "a_b"'),
        (stage("matrix: {a: {range: [1, 999999999999]}}"), "the limit is 10,000,000"),
        (stage("matrix: {a: {range: [1, 9999]}, b: {range: [1, 9999]}}"), "the limit is 10,000,000"),
        (stage("matrix: {a: {lines: nope.txt}}"), "r.yaml:4: t.matrix.a: there is no file nope.txt"),
        (stage("outputs: [$lr]"), "$lr is not a parameter"),
        (stage("rules: [{match: '(', cause: error}]"), "is not a regular expression"),
        ("stages:\n  t:\n    run: echo a: b\n", "r.yaml:3: this is not valid YAML"),
        ("stages:\n\tt: {}\n", "r.yaml:2: this is not valid YAML"),
        ("stages:\n  t:\n    run: ! grep x y\n", "r.yaml:3: a value that starts with"),
        (stage("outputs: [model-${lr}.pt]"), "r.yaml:4: this is not valid YAML"),
        (stage("outputs: [model-${lr}.pt]"), "holds ${name} needs quotes"),
        pytest.param(
            f"stages: {{t: {{setup: {'x' * 70_000}, run: {'x' * 70_000}}}}}", "with its `setup`, this passes", id="long"
        ),
        ("stages: {t: {}}", "`run` is missing"),
        ("", "there are no stages"),
        (b"stages: {t: {run: \xe9}}", "r.yaml:1: this is not UTF-8"),
        pytest.param("[" * 100 + "]" * 100, "nested more than 40 deep", id="deep"),
        pytest.param("#" * (17 << 20), "larger than 16 MB", id="large"),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)),
            "aliases",
            id="bomb",
        ),
    ],
)
def test_bad_recipes(plan, recipe, message):
    with pytest.raises(OutlastError) as caught:
        plan(recipe)
    assert message in str(caught.value) and len(caught.value.problems) == 1


def test_x_keys_hold_anchors(plan):
    assert plan("x-grid: &grid {n: [1, 2]}\n" + stage("matrix: *grid")) == ["t[n=1]", "t[n=2]"]


def test_a_thousand_excludes(plan):
    excluded = json.dumps([{"a": n, "b": 1} for n in range(1000)])
    assert plan(stage("matrix: {a: {range: [0, 1000]}, b: [1]}", f"exclude: {excluded}")) == ["t[a=1000,b=1]"]


YAML_VALUES = st.recursive(
    st.sampled_from(["", "t", "1", "0", "-1", "2s", "1G", "$x", "true", "*", "a b"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["range", "glob", "stage", "same", "count", "cpus", "x", "after", "cause"]),
            inner,
            max_size=2,
        )
    ),
    max_leaves=5,
)


def test_no_recipe_gives_a_traceback(plan):
    @given(st.dictionaries(st.sampled_from(sorted(grammar.STAGE_FIELDS)), YAML_VALUES, max_size=3), st.booleans())
    def check(keys, as_defaults):
        recipe = (
            {"defaults": keys, "stages": {"t": {"run": "x"}}} if as_defaults else {"stages": {"t": {"run": "x"} | keys}}
        )
        try:
            assert plan(json.dumps(recipe))
        except OutlastError as error:
            assert all(problem.startswith("r.yaml:") for problem in error.problems)

    check()


@given(st.text("ab:-[]{}&*!|>'\"#, \n\t<", max_size=30))
def test_any_text_parses_or_is_refused_by_line(source):
    try:
        assert document.parse(source, "f", document.Problems()).line >= 1
    except OutlastError as error:
        assert str(error).startswith("f:")


@given(st.dictionaries(st.from_regex(r"[a-z_]\w{0,3}", fullmatch=True).filter(str.isascii), st.text(), max_size=3))
def test_an_id_gives_back_its_parameters(params):
    assert taskid.params_of(taskid.format_id("t", params)) == params


@given(st.text(st.characters(codec=None) | st.sampled_from("\x1b[]\x07\r")))
def test_printable_text_holds_no_control_character(source):
    assert all(char in "\n\t" or not (char < " " or "\x7f" <= char <= "\x9f") for char in text.printable(source))


def test_units():
    assert [units.parse_duration(each) for each in ("90s", "1.5h", "1h30m", "1:30:00", "2-00:00:00")] == [
        90,
        5400,
        5400,
        5400,
        172800,
    ]
    assert [units.parse_memory(each) for each in ("512M", "8G", "1.5gb", "1TiB")] == [512, 8192, 1536, 1 << 20]
    assert [replies.parse_time(each) for each in ("5", "5:30", "1:00:00", "2-1", "infinite")] == [
        300,
        330,
        3600,
        176400,
        None,
    ]


SPANS = st.builds(
    lambda first, more, width: f"{first:0{width}}-{first + more:0{width}}",
    st.integers(0, 12),
    st.integers(0, 3),
    st.integers(2, 3),
)
GROUPS = st.builds(
    "{}[{}]".format, st.sampled_from(["n", "r", "gpu-"]), st.lists(SPANS, min_size=1, max_size=2).map(",".join)
)


@given(st.lists(st.lists(GROUPS, min_size=1, max_size=2).map("".join), min_size=1, max_size=3).map(",".join))
def test_host_lists_agree_with_clustershell(hosts):
    assert sorted(hostlist.expand(hosts)) == sorted(NodeSet(hosts))


@pytest.mark.parametrize("hosts", ["n[1-", "n[3-1]", "n[a]", "n[1-999999999]", "-oProxyCommand=x", ""])
def test_bad_host_lists(hosts):
    with pytest.raises(ValueError):
        grammar.parse_hosts(hosts)


def test_other_slurm_versions_answers():
    (kind,) = survey.parse_partitions(
        "CLUSTER: x\ngpu*|g[1-2]|64+|500000|gpu:a100:4(S:0-1),gpu:v100:2,mps:400|2-00:00:00|GANG,SUSPEND"
    )
    assert (kind["gpus"], kind["limit"], kind["preemptible"]) == ({"a100": 4, "v100": 2}, 172800, True)
    assert replies.submit_answer(replies.Reply(0, "note: 5 left\n123;west\n", ""), False) == Submitted("123", "west")
    assert replies.parse_queue("7|N/A|EXPEDITING|n1|5:00|main|p-1x1|None", "p-")["1x1"].phase is not JobPhase.ENDED


SHEET = [{"sample": "007", "reads": "a,b;c.fq"}, {"sample": "é8", "reads": ""}]


@pytest.mark.parametrize(
    "saved",
    [
        'sample,reads\n007,"a,b;c.fq"\né8,\n'.encode(),
        '\ufeffsample ; reads\r\n\r\n007;"a,b;c.fq"\r\n;\r\né8;'.encode(),
        "sample\treads\r\n007\ta,b;c.fq\r\né8\t\r\n".encode("utf-16"),
        'Run 12 samples,,\n,,\nsample,reads,\n007,"a,b;c.fq",\né8,,\n'.encode(),
        'sep=;\nsample;reads\n007;"a,b;c.fq"\né8;\n'.encode(),
        '{"sample": "007", "reads": "a,b;c.fq"}\n\n{"reads": null, "sample": "é8"}'.encode(),
    ],
    ids=["clean", "bom-semicolons-blanks", "utf-16", "title", "sep-line", "json-lines"],
)
@pytest.mark.parametrize("key", [[], ["sample"]])
def test_sheets_as_they_are_really_saved(tmp_path, saved, key):
    (tmp_path / "s.csv").write_bytes(saved)
    assert read_table(str(tmp_path / "s.csv"), key) == SHEET


def test_tables_round_trip(tmp_path):
    cells = st.text('ab1 ,;\t"|\n', min_size=1, max_size=5).filter(lambda cell: cell == cell.strip())

    @given(st.lists(cells, min_size=1, max_size=4), st.sampled_from(",;\t"))
    def check(values, delimiter):
        # A TSV's quoted cell of several lines is refused if each line could be a row.
        assume(delimiter != "\t" or not any("\n" in value and "\t" in value for value in values))
        out = io.StringIO()
        csv.writer(out, delimiter=delimiter).writerows([("id", "value"), *enumerate(values)])
        (tmp_path / "s.csv").write_bytes(out.getvalue().encode())
        assert [row["value"] for row in read_table(str(tmp_path / "s.csv"), [])] == values

    check()


def test_duplicate_keys_and_ragged_rows_are_named_by_line(plan):
    with pytest.raises(OutlastError) as caught:
        plan(stage("table: s.csv", "key: [id]"), **{"s.csv": "id,x\n1,a\n\n1,b\n2\n3,c,d\n"})
    assert [problem[:8] for problem in caught.value.problems] == ["s.csv:4:", "s.csv:5:", "s.csv:6:"]


def test_a_lone_column_whose_values_hold_commas_is_not_taken_for_a_title(plan):
    with pytest.raises(OutlastError, match=r"s\.csv:2: this row has 2 cells"):
        plan(stage("table: s.csv"), **{"s.csv": "name\nSmith, J\nDoe, K\n"})
