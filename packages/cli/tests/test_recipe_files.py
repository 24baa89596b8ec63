"""Reading a recipe. Every mistake here is found before a model is looked for."""

from pathlib import Path

import pytest

from modelkiln.cli.recipes.making import make
from modelkiln.cli.recipes.plan import read_plan
from modelkiln.contract import InputError, ModelkilnError, OutputError

MODEL = 'model = "./nowhere"\n'


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))

    def read(text, encoding="utf-8", **overrides):
        (tmp_path / "web.toml").write_bytes(text.encode(encoding))
        return read_plan(tmp_path / "web.toml", **overrides)

    return read


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[quantise]", "line 2: quantise is not a known key. Did you mean 'quantize'?"),
        (
            "[quantize]\nmode = 'q4'",
            "line 3: quantize.mode is not a known key. Did you mean 'modes'",
        ),
        ("[parts.model.quantize]\nop_block_list = []", "Did you mean 'op-block-list'?"),
        ("[parts.vision-encoder]", "line 2: parts.vision-encoder: 'vision-encoder' is not a part"),
        ("[parts.qwenvl_a]", "Did you mean 'QwenVL_A'?"),
        ("[parts.QwenVL_A]", "export.layout is 'hub', which has no such part"),
        ("skip = ['slimm']", "line 2: skip: 'slimm' is not a stage. Did you mean 'slim'?"),
        ("quantize.modes = 'q4'", "expected a list"),
        ("quantize.modes = []", "quantize.modes is empty"),
        ("quantize.modes = ['q4fp16']", "Did you mean 'q4f16'?"),
        ("quantize.op-block-list = ['conv']", "Did you mean Conv?"),
        ("quantize.head-bits = 5", "quantize.head-bits: --head-bits takes 4 or 8"),
        ("quantize.block-size = 48", "quantize.block-size: --block_size takes 16"),
        ("quantize.per-channel = true", "it is for q8, int8, uint8 and qdq, but"),
        ("quantize.override = 'lm_head'", "takes PATTERN=MODE"),
        ("quantize.calibration = '.'", "it is for qdq, method gptq and target-size, but"),
        ("quantize.modes = ['qdq']", "Give it --calibration"),
        ("quantize.eval = 'absent.txt'", "quantize.eval: --eval names"),
        ("quantize.eval = 3", "true, false or the name of a file"),
        ("quantize.fp16-cache = true", "it is for fp16 and q4f16, but the modes are q4"),
        ("[parts.model.quantize]\nmodes = ['fp16']\nhead-bits = 4", "line 4: parts.model.quantize"),
        ("slim.skip = ['shape-inference']", "Did you mean 'shape_inference'?"),
        ("slim.inputs = 'absent.npz'", "slim.inputs: there is no file"),
        ("slim = {compare = false, tolerance = 0.1}", "no use with `compare = false`"),
        ("size-limit.max-size = '2 GBytes'", "max-size: this must be a size"),
        ("size-limit.max-size = 1.5", "max-size: this must be a size"),
        ("merge.chunk-size = true", "chunk-size: this must be a size"),
        ("fix-gpu-buffers.max-buffers = 3", "max-buffers: Input should be greater"),
        ("export.max-length = 64", "line 2: export: --max-length is a setting of --layout parts"),
        ("[parts.model]\nskip = ['merge']\nmerge.external = true", "the part skips merge"),
        ("output = ''", "output: '' names nothing"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, text, words):
    with pytest.raises(ModelkilnError, match=r"web\.toml, line \d") as caught:
        read(MODEL + text)
    assert words in str(caught.value)


def test_a_part_changes_only_the_keys_that_it_gives(read):
    plan = read(
        MODEL
        + """
        skip = ["slim"]
        quantize = {modes = ["q4", "fp16"], head-bits = 4, fp16-cache = true}
        merge = {chunk-size = "1.5 kB", external = true}
        [parts.vision_encoder]
        skip = []
        quantize.op-block-list = ["Conv"]
        merge.chunk-size = 4096
        """
    )
    own, other = plan.part("vision_encoder"), plan.part("embed_tokens")
    assert (own.skip, other.skip) == ([], ["slim"])
    assert (own.merge.chunk_size, own.merge.external, other.merge.chunk_size) == (4096, True, 1500)
    q4, fp16 = (plan.quantizing(own.quantize, mode) for mode in own.quantize.modes)
    assert (q4.head_bits, q4.fp16_cache, q4.op_block_list) == (4, False, ("Conv",))
    assert (fp16.head_bits, fp16.fp16_cache) == (8, True)
    assert plan.quantizing(other.quantize, "q4").op_block_list == ()


def test_each_mode_gets_the_options_that_it_takes(read, tmp_path):
    (tmp_path / "text").touch()
    plan = read(
        MODEL
        + """
        [quantize]
        modes = ["q4", "q8", "fp16"]
        method = "gptq"
        calibration = "text"
        target-size = "2MB"
        is-symmetric = false
        per-channel = true
        max-kl = 1
        """
    )
    table = plan.recipe.quantize
    q4, q8, fp16 = (plan.quantizing(table, mode) for mode in table.modes)
    assert (q4.calibration, q4.target_size, q4.is_symmetric) == (tmp_path / "text", 2e6, False)
    assert (q8.method, q8.calibration, q8.per_channel, q4.per_channel) == ("rtn", None, True, None)
    assert (fp16.evaluate, fp16.max_kl) == (True, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_paths_start_at_the_recipe(read, tmp_path, encoding):
    (tmp_path / "owner/local").mkdir(parents=True)
    plan = read('model = "owner/local"\r\noutput = "out"\r\n', encoding)
    assert (plan.model, plan.output) == (str(tmp_path / "owner/local"), tmp_path / "out")
    plan = read('model = "owner/remote"')
    assert (plan.model, plan.output) == ("owner/remote", tmp_path / "build/web")
    plan = read(MODEL, model="given", output=Path("here"))
    assert (plan.model, plan.output) == ("given", Path("here"))


def test_a_wrong_target_or_destination_comes_before_the_model(read, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'fix-gpu-buffers'"):
        make(read(MODEL), "fix_gpu_buffers")
    with pytest.raises(OutputError, match="did not write it"):
        make(read(MODEL + 'output = "."'))
    with pytest.raises(InputError, match=r"There is no folder .*nowhere"):
        make(read(MODEL))
    assert not (tmp_path / "build").exists()
