from dataclasses import replace

import pytest
from matplotlib.text import Text
from samples import MACHINE, case, measurement

from qkernels import plots, results
from qkernels.bench.conversion import Conversion

HOSTILE = r"<script>$\frac{$</script>"


@pytest.fixture
def table(tmp_path):
    cpu = [case("dot", 1), case("ggml", 4), case("ggml-repack", 3), case("dot", 0.5, threads=2)]
    for shape in ("4096x4096", f"8x32 {HOSTILE}"):
        results.save(measurement(*cpu, shape=shape), results.folder(tmp_path, "box", "s"))
    on_gpu = {"threads": 0, "activations": "exact", "dtype": "float16"}
    gpu = measurement(
        case("triton", 0.02, **on_gpu),
        case("dense-float16", 0.05, **on_gpu),
        machine=replace(MACHINE, kind="cuda", threads=0),
    )
    results.save(gpu, results.folder(tmp_path, "gpu", "s"))
    return results.load(tmp_path, "s")


def texts(figure):
    return {text.get_text() for text in figure.findobj(Text)}


def test_a_row_for_each_machine_and_thread_count_with_the_better_ggml_layout(table):
    figure = plots.latency_by_bits(table, m=1)
    rows = [ax.get_ylabel() for ax in figure.axes[::2]]
    assert rows == ["box\nms, 1 thread", "box\nms, 2 threads", "gpu\nms"]
    drawn = sorted(float(y) for line in figure.axes[0].lines for y in line.get_ydata())
    assert drawn == pytest.approx([0.8, 1, 3])


def test_parameters_choose_and_rename(table):
    labels = {"dot": "Ours", "box": "Desk"}
    figure = plots.latency_by_bits(
        table,
        1,
        machines=["box"],
        shapes=["4096x4096"],
        contenders=["dot"],
        labels=labels,
        width=3.3,
        font_size=7,
    )
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["Ours", "hardware limit"]
    assert [ax.get_ylabel() for ax in figure.axes] == ["Desk\nms, 1 thread", "Desk\nms, 2 threads"]
    assert (figure.get_figwidth(), figure.axes[0].title.get_fontsize()) == (3.3, 7)


def test_an_empty_figure_says_why(table):
    assert any("Nothing" in text for text in texts(plots.latency_by_bits(table, m=256)))


def test_pdfs_embed_truetype_fonts_and_names_stay_text(table, tmp_path):
    figure = plots.latency_by_bits(table, m=1)
    plots.save(figure, tmp_path / "figure")
    assert f"8x32 {HOSTILE}" in texts(figure)
    pdf = (tmp_path / "figure.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    html = plots.show(plots.cases(table)).data
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_findings_are_computed(table):
    sentence = plots.findings(table[table.machine == "box"]).data
    for fact in (
        "3.00x as fast",
        "ggml-repack",
        "faster in 2 of 2",
        "80% of read",
        "Bound by memory",
    ):
        assert fact in sentence


@pytest.fixture
def survey(tmp_path):
    """q4_1 is both slower and worse than q4_k."""
    facts = {"q2_k": (1, 0.3), "q4_k": (2, 0.07), "q4_1": (3, 0.08), "q8_0": (4, 0.005)}
    done = replace(
        measurement(*(case("dot", ms, fmt) for fmt, (ms, _) in facts.items()), shape=HOSTILE),
        conversions=tuple(Conversion(fmt, 4.5, error, 1) for fmt, (_, error) in facts.items()),
    )
    results.save(done, results.folder(tmp_path, "box", "s"))
    return results.load(tmp_path, "s")


def test_the_survey_names_its_frontier_and_lists_every_format(survey, tmp_path):
    assert list(plots.frontier(survey).format) == ["q2_k", "q4_k", "q8_0"]
    scatter, lines = plots.time_against_error(survey), plots.time_by_format(survey)
    assert texts(scatter) & set(survey.format) == {"q2_k", "q4_k", "q8_0"}
    labels = [label.get_text().split(",")[0] for label in lines.axes[0].get_yticklabels()]
    assert labels == ["q8_0", "q4_k", "q4_1", "q2_k"]
    for draw in (plots.time_against_error, plots.time_by_format):
        assert "Nothing" in draw(survey, contenders=["ggml"]).get_supxlabel()
        plots.save(draw(survey, width=3.3), tmp_path / "narrow")
