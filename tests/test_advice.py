"""The advisor's and the budget's parts, and both studies on tiny models."""

import copy
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tiny_models import tiny

import qkernels as qk
from qkernels import results
from qkernels.bench import measure
from qkernels.bench.models import fidelity, meter, prediction
from qkernels.bench.models.advice import advise
from qkernels.bench.models.anatomy import by_name
from qkernels.bench.models.budget import token_budgets
from qkernels.bench.models.harness import Course
from qkernels.bench.models.planning import Budget, cheapest
from qkernels.bench.models.texts import Text
from qkernels.bench.peers import llama
from qkernels.models import gguf_models
from qkernels.models.loading import Source

COURSE = Course("cpu", 1, 8, 2, 1, "int8", 0)
SMALL = "prompt: 8, tokens: 2, rounds: 1, threads: 1, device: cpu, name: box"


@pytest.fixture(autouse=True)
def _few_cold_copies(monkeypatch):
    monkeypatch.setattr("qkernels.bench.machine.Machine.cold_bytes", 2**20)


def saved(name, folder):
    """With a tokenizer that has a token for each letter."""
    tiny(name).save_pretrained(folder)
    letters = tokenizers.models.BPE({chr(i): i for i in range(128)}, [], unk_token="?")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    fast.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("seed", range(10))
def test_the_plan_is_the_best_of_all_that_fit(seed):
    rng = np.random.default_rng(seed)
    costs, losses = rng.integers(1, 50, (5, 3)).tolist(), rng.random((5, 3)).tolist()

    def total(table, picks):
        return sum(row[pick] for row, pick in zip(table, picks, strict=True))

    limit = rng.integers(40, 160) + 0.5
    fitting = [p for p in itertools.product(range(3), repeat=5) if total(costs, p) <= limit]
    best = min(fitting, key=lambda picks: total(losses, picks), default=None)
    assert cheapest(costs, losses, limit) == (best and list(best))
    assert total(costs, cheapest(costs, losses, least := sum(map(min, costs)))) == least


def test_budgets_as_people_write_them():
    assert Budget.of(" 80mb") == Budget.of("0.08 GB") == ("bytes", 8e7)
    assert Budget.of("4.5 bits") == ("bits", 4.5)
    assert Budget.of("Q4_K") == ("q4_k", 0)
    for unclear in ("80", "0 MB", "4,5 bits"):
        with pytest.raises(ValueError, match=r"80 MB, 4\.5 bits"):
            Budget.of(unclear)


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "a.txt").write_bytes("caf\xe9\r\nau lait".encode(encoding))
        assert Text.read("a.txt", tmp_path).content == "caf\xe9\nau lait"
    (tmp_path / "a.txt").write_bytes("caf\xe9 au lait".encode("latin-1"))
    with pytest.raises(ValueError, match="not UTF-8"):
        Text.read("a.txt", tmp_path)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "qwen3_moe"])
def test_a_sensitivity_is_the_divergence_that_the_layer_alone_causes(name):
    dense, text = tiny(name, num_hidden_layers=1), torch.randint(200, (8, 128))
    versions = {n: {"q5_0": qk.quantize(g[0].dense, "q5_0")} for n, g in by_name(dense).items()}
    scores = fidelity.sensitivities(dense, versions, text, "exact", 0)
    for layer in (n for n in versions if "mlp" in n or n == "lm_head"):
        plan = {layer: "q5_0"} | dict.fromkeys((n for n in versions if "experts" in n), "q5_0")
        plan = plan if "experts" in layer else {layer: "q5_0"}
        ((kl, _),) = fidelity.compare(dense, [qk.quantize_model(copy.deepcopy(dense), plan)], text)
        assert sum(scores[n]["q5_0"] for n in plan) == pytest.approx(np.mean(kl), rel=0.3)


def test_calibrated_sensitivities_add_up_to_what_a_coarse_format_does():
    dense, text = tiny("gpt2", num_hidden_layers=4, vocab_size=600), torch.randint(200, (2, 32))
    versions = {
        n: {"int2g32": qk.quantize(g[0].dense, "int2g32")} for n, g in by_name(dense).items()
    }
    scores = fidelity.calibrated(dense, versions, text, "exact", 0)
    for part in (["lm_head"], [name for name in versions if name != "lm_head"]):
        model = qk.quantize_model(copy.deepcopy(dense), dict.fromkeys(part, "int2g32"))
        ((kl, _),) = fidelity.compare(dense, [model], text)
        assert sum(scores[name]["int2g32"] for name in part) == pytest.approx(np.mean(kl))


def test_perplexity_is_transformers_own():
    model, text = tiny("llama"), torch.randint(200, (3, 20))
    ((kl, perplexity),) = fidelity.compare(model, [model], text)
    assert perplexity == pytest.approx(model(text, labels=text).loss.exp().item(), rel=1e-4)
    assert kl == [0, 0, 0]


def test_the_meter_puts_each_delay_in_its_own_part(monkeypatch):
    model, now = qk.quantize_model(tiny("llama"), "q4_0"), [0]
    monkeypatch.setattr(meter, "perf_counter", lambda: now[0])

    def delay(module, seconds, in_torch):
        def spend(x):
            if in_torch and torch.overrides.has_torch_function((x,)):
                return torch.overrides.handle_torch_function(spend, (x,), x)
            now[0] += seconds

        forward = module.forward
        module.forward = lambda *a, **k: (spend(torch.ones(1)), forward(*a, **k))[1]

    block = model.model.layers[0]
    delay(block.self_attn.q_proj, 1, True)
    delay(block.self_attn, 20, True)
    delay(block.mlp, 300, True)
    delay(block, 4000, False)
    found = meter.split(model, {block.self_attn.q_proj}, COURSE)
    assert found == {"matmuls": 1, "attention": 20, "other ops": 300}


@pytest.mark.parametrize("name", ["llama3", "gpt_oss"])
def test_a_config_alone_is_advised_on_with_a_part_of_each_matrix(name, tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "STAND_IN_WEIGHTS", 20_000)
    monkeypatch.setattr(prediction, "RACED_WEIGHTS", 4096)
    (model := tiny(name)).config.save_pretrained(tmp_path)
    source, text = Source.find(tmp_path / "config.json"), Text.read("python")
    *races, done = advise(source, ["q8_0"], COURSE, "60 tokens/s", text, 64)
    assert max(race.n for race in races) <= 64
    assert "without weights" in done.model.notes[0]
    dense, ours = done.model.variants
    assert dense.bytes == sum(p.nbytes for p in model.parameters())
    held = qk.summary(qk.quantize_model(model, {"*": "q8_0", "model.embed_tokens": "q8_0"}))
    assert ours.bytes == held.quantized_bytes + held.dense_bytes


def test_a_prediction_is_the_stand_ins_time_with_its_matmuls_exchanged(tmp_path, monkeypatch):
    """Every clock is rigged: a product takes a second for each of its bits, and a token 100."""

    def rigged(field, workload, **options):
        done = measure(field, workload, **options)
        races = [[replace(case, samples=[case.bits]) for case in race] for race in done.races]
        return replace(done, races=races)

    monkeypatch.setattr(prediction, "measure", rigged)
    monkeypatch.setattr("qkernels.bench.models.advice.generate", lambda *_: (900, 100))
    tiny("llama").config.save_pretrained(tmp_path)
    *_, done = advise(Source.find(tmp_path / "config.json"), ["q8_0"], COURSE, "9 bits", None, 64)
    ours, products = done.model.variants[1], 2 * 7 + 1
    assert (ours.predicted_token, ours.predicted_prompt) == (100 + 4 * products, 900 + 4 * products)


def test_a_gguf_is_budgeted_as_it_is_and_a_disagreeing_peer_gets_no_time(
    tmp_path, ggml, monkeypatch
):
    model = qk.quantize_model(tiny("qwen3_moe"), {"*": "q5_0"})
    gguf_models.write(model, file := tmp_path / "model.gguf")
    (done,) = token_budgets(Source.find(file), ["q4_0"], COURSE)
    cases = {case.contender: case for case in done.races[0]}
    assert {(c.format, c.status) for c in cases.values()} == {("dense", "timed"), ("q5_0", "timed")}
    attention, experts = 64 * (128 + 64 + 64 + 128), 2 * 3 * 32 * 64
    assert done.n == 2 * (attention + experts) + 200 * 64

    tiny("qwen2", hidden_act="tanh").save_pretrained(tmp_path / "odd")
    (done,) = token_budgets(Source.find(tmp_path / "odd"), ["q8_0"], COURSE)
    assert (done.races[0][-1].status, "hidden_act" in done.races[0][-1].reason) == ("skipped", True)

    monkeypatch.setattr(llama.Llama, "logits", lambda *_: 3 * torch.randn(3, 200))
    (done,) = token_budgets(Source.find(file), ["q8_0"], COURSE)
    assert [(c.status, c.samples) for c in done.races[0][-2:]] == [("wrong", [])] * 2


def test_both_studies_from_the_command_to_the_plan(project, command):
    folder = saved("llama", project / "my model")
    Path("odd.json").write_text('{"model_type": "novel"}')
    settings = f"{SMALL}, formats: [int3g32, q4_0, q8_0], text_tokens: 256, budget: 6 bits"
    run = command("figures", "--model", "my model, odd.json", "--set", settings)
    assert run.exit_code == 0, run.output
    assert "model_budget skips a model: transformers" in run.stderr
    assert {path.name for path in Path("outputs/box").iterdir()} == {
        "model_advisor",
        "model_budget",
    }

    (advice,) = results.model_runs(place := Path("outputs/box/model_advisor"))
    rows = advice.rows
    assert rows.mean_kl["q8_0"] < rows.mean_kl["plan"] < rows.mean_kl["q4_0"]
    assert rows.within_budget.to_dict() == {n: n not in ("dense", "q8_0") for n in rows.index}
    plan = json.loads((place / "plan-my-model-6-bits.json").read_text())
    held = qk.summary(qk.quantize_model(qk.load_model(folder), plan))
    assert held.quantized_bytes + held.dense_bytes == rows.bytes["plan"]
    budget = Path("outputs/box/model_budget/report.html").read_text()
    assert "the work between the matmuls binds" in budget
    assert "which GGUF does not have" in budget
    for file in Path("outputs").rglob("*.*"):
        assert "jobs" in file.parts or str(project.parent).encode() not in file.read_bytes()


def test_the_budget_shows_the_activations_that_were_last_asked_for(project, command):
    saved("gpt2", project / "model")
    for activations in ("int8", "exact", "int8"):
        settings = f"{SMALL}, formats: q8_0, activations: {activations}"
        run = command("figures", "--study=model_budget", "--model=model", "--set", settings)
        assert run.exit_code == 0, run.output
        shown = results.load("outputs", "model_budget", main=True).query("ours")
        assert set(shown.activations) == {activations}


def test_a_config_is_advised_on_and_its_budget_is_a_skip_with_the_reason(project, command):
    tiny("gpt2").config.save_pretrained("bare")
    run = command("figures", "--model", "bare/config.json", "--set", f"{SMALL}, formats: q8_0")
    assert run.exit_code == 0, run.output
    assert (
        "bare is predicted to generate" in Path("outputs/box/model_advisor/finding.txt").read_text()
    )
    budget = Path("outputs/box/model_budget/finding.txt").read_text()
    assert budget == "bare was not run: bare was given as a config, without weights.\n"
