"""`train-draft` on a tiny random model."""

import json
import re
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from eagle_reference import Reference
from export_reference import write_tiny

from modelkiln.contract import DamagedFileError, InputError, OutputError, progress
from modelkiln.export import export, train_draft

pytestmark = pytest.mark.torch

QUICK = {"tokens": 600, "threads": 1, "vocab_size": 20}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    import tokenizers
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 24}
    folder = tmp_path_factory.mktemp("base") / "model"
    write_tiny(folder, eos_token_id=None, max_position_embeddings=64, **sizes)
    words = [*(f"w{n}" for n in range(21)), "user", "assistant", "?"]
    table = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="?")
    backend = tokenizers.Tokenizer(table)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = (
        "w1 w2 {% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}assistant{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def begun(model):
    return train_draft(model, model.with_name("begun"), steps=1, **QUICK)


def test_training_lowers_the_held_out_loss_and_exports(model, begun, tmp_path, capsys):
    head = shutil.copytree(begun, tmp_path / "head")
    with progress.shown():
        train_draft(model, head, steps=1, **QUICK)
        train_draft(model, head, steps=8, **QUICK)
    log = capsys.readouterr().err
    before, after = map(float, re.findall(r"steps: held-out loss ([\d.]+)", log))
    assert after < before
    assert "Resuming after step 1." in log and "Writing" not in log and "Reading" not in log
    assert export(head, tmp_path / "bundle").graph().is_file()
    assert (head / "model.safetensors").stat().st_mode == (head / "config.json").stat().st_mode


def test_an_interrupted_run_ends_as_a_whole_one_does(model, begun, tmp_path):
    head = shutil.copytree(begun, tmp_path / "head")
    states = head / "training/states.bin"
    states.write_bytes(states.read_bytes()[: states.stat().st_size // 2 + 3])
    with (head / "training/text.jsonl").open("a") as file:
        file.write('{"messages": [{"ro')
    for name in ("training/progress.pt", "model.safetensors"):
        (head / name).unlink()
    train_draft(model, head, steps=1, **QUICK)
    for name in ("training/text.jsonl", "training/states.bin", "model.safetensors"):
        assert (head / name).read_bytes() == (begun / name).read_bytes()


def test_the_stored_states_are_the_models_own(model, tmp_path):
    import torch
    import transformers

    from modelkiln.export.eagle.teacher import teach

    base = transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
    texts = [[1, 2, 3, 4, 5], [1, 2, 9, 8, 7, 6]]
    lessons = teach(base, texts, [2, 0, 1], tmp_path / "states.bin")
    layers = base(torch.tensor(texts[1:]), output_hidden_states=True).hidden_states
    expected = torch.cat([layers[n][0, 2:] for n in (2, 0, 1, 3)], -1)
    assert lessons.tokens.tolist() == [1, 2, 3, 4, 5, 9, 8, 7, 6]
    torch.testing.assert_close(lessons.states[5:], expected.bfloat16())


def test_what_is_trained_is_what_the_checkpoint_computes(begun):
    import torch

    from modelkiln.export.eagle.head import Head, Sizes

    head = Head(Sizes(32, 48, 4, 8), torch.ones(96), torch.ones(32)).requires_grad_(False)
    head.load_state_dict(torch.load(begun / "training/progress.pt")["head"])
    reference, draws = Reference(begun), torch.Generator().manual_seed(0)
    taps, embeddings = (torch.randn(1, 12, width, generator=draws) for width in (96, 32))
    origins = torch.tensor([6, 2, 8])
    first, *deeper = head.unroll(taps, embeddings, [origins, origins[:2], origins[:1]])
    expected = reference.along(taps[0, :7], embeddings[0, :10])
    found = torch.cat([first[1][0, :7], *(states[0, :1] for _, states in deeper)])
    logits = found.double() @ reference.weights["lm_head"].T
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_the_users_prompts_and_text(model, tmp_path):
    (tmp_path / "prompts.txt").write_text("w3 w4\r\n\r\nw5\r\n", encoding="utf-16")
    settings = {"threads": 1, "steps": 1}
    train_draft(model, tmp_path / "a", prompts=tmp_path / "prompts.txt", tokens=150, **settings)
    text = tmp_path / "a/training/text.jsonl"
    chats = [json.loads(line)["messages"] for line in text.read_text().splitlines()]
    assert [chat[0]["content"] for chat in chats[:3]] == ["w3 w4", "w5", "w3 w4"]
    train_draft(model, tmp_path / "b", text=text, **settings)
    assert len({(tmp_path / n / "model.safetensors").read_bytes() for n in "ab"}) == 1


def test_minutes_end_the_fitting(model, begun, tmp_path, monkeypatch):
    import torch

    from modelkiln.export.eagle import fitting, run

    clock = SimpleNamespace(monotonic=lambda: 25.0 * advance.call_count)
    monkeypatch.setattr(run, "time", clock)
    head = shutil.copytree(begun, tmp_path / "head")
    (head / "training/progress.pt").unlink()
    step = fitting.Fitting.advance
    with mock.patch.object(fitting.Fitting, "advance", autospec=True, side_effect=step) as advance:
        train_draft(model, head, minutes=1, **QUICK)
    assert torch.load(head / "training/progress.pt")["step"] == 3  # begun at 0, 25 and 50 s


def test_a_long_text_is_tokenized_in_pieces_to_the_same_ids(model):
    import tokenizers
    import transformers

    from modelkiln.export.eagle.texts import tokenized

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "w1 $A w2", special_tokens=[("w1", 1), ("w2", 2)]
    )
    text = "".join(f"w{index % 21} {'x' * (index % 199 + 1)} " for index in range(11_000))
    expected, spy = tokenizer(text).input_ids, mock.Mock(wraps=tokenizer)
    assert (expected[0], expected[-1]) == (1, 2)
    assert [token for piece in tokenized([text], spy, 64) for token in piece] == expected
    assert max(len(call.args[0]) for call in spy.call_args_list) <= 1_000_000 < len(text)


@pytest.mark.parametrize("refused_before", [False, True])
def test_one_run_at_a_time_has_the_folder(model, tmp_path, refused_before):
    def rival(*_):
        running.side_effect = None
        with pytest.raises(OutputError, match="Another train-draft is writing"):
            train_draft(model, tmp_path, seed=1)

    with mock.patch("modelkiln.export.eagle.run.run") as running:
        if refused_before:  # which leaves its settings, and nothing else
            train_draft(model, tmp_path)
        running.side_effect = rival
        train_draft(model, tmp_path, seed=1)
    assert running.call_count == 1 + refused_before


def test_a_run_that_was_killed_as_it_began_does_not_hold_the_folder(model, tmp_path):
    (tmp_path / "training").mkdir()
    with mock.patch("modelkiln.export.eagle.run.run") as running:
        train_draft(model, tmp_path)
        (tmp_path / "training/settings.json").unlink()
        train_draft(model, tmp_path)
    assert running.call_count == 2


def test_mistakes_are_refused_and_lose_nothing(model, begun, tmp_path):
    weights = (begun / "model.safetensors").read_bytes()
    with pytest.raises(OutputError, match="differs in: seed"):
        train_draft(model, begun, seed=1, **QUICK)
    assert (begun / "model.safetensors").read_bytes() == weights
    with pytest.raises(OutputError, match="no training to resume"):
        train_draft(model, model)
    with pytest.raises(InputError, match="layers are 0 to 2"):
        train_draft(model, tmp_path / "head", eagle_layers=(0, 1, 3))
    with pytest.raises(InputError, match="must be three whole numbers"):
        train_draft(model, tmp_path / "head", eagle_layers=(), steps=1, **QUICK)
    with pytest.raises(InputError, match="--minutes must be"):
        train_draft(model, tmp_path / "head", minutes=float("nan"))
    (tmp_path / "bad.jsonl").write_text('{"text": "w1"}\n{"messages": "w1"}\n')
    with pytest.raises(DamagedFileError, match=", line 2 "):
        train_draft(model, tmp_path / "head", text=tmp_path / "bad.jsonl")
    with pytest.raises(InputError, match="--prompts takes plain text"):
        train_draft(model, tmp_path / "head", prompts=tmp_path / "bad.jsonl")
    (tmp_path / "array.json").write_text('[\n{"text": "w1"}\n]')
    with pytest.raises(DamagedFileError, match="one whole object on each line"):
        train_draft(model, tmp_path / "head", text=tmp_path / "array.json")
    assert not (tmp_path / "head").exists()
    (tmp_path / "short.txt").write_text("w1 w2 w3")
    with pytest.raises(InputError, match="has 3 tokens"):
        train_draft(model, tmp_path / "head", text=tmp_path / "short.txt")
