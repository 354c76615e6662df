"""The plain output folder runs in optimum's ORTModelForCausalLM."""

import pytest
from support import fixture
from support.consumers import optimum_model, optimum_tokens, plain_tokens

import gqa_fuser

pytestmark = pytest.mark.xdist_group("torch")
PROMPTS = [[5, 17, 33, 9, 80, 41], [23, 7]]
NAMES = [
    "optimum-llama",
    "optimum-mistral",
    "optimum-gptj",
    "optimum-bloom",
    "optimum1x-llama",
    "optimum116-llama-merged",
]


@pytest.mark.parametrize("binding", [False, True], ids=["plain", "io binding"])
@pytest.mark.parametrize("name", NAMES)
def test_greedy_beam_and_left_padded_generations_are_the_exports(name, binding, tmp_path):
    report = gqa_fuser.fuse(fixture(name).parent, tmp_path).report
    assert not any("optimum" in warning for warning in report.warnings)
    before, after = optimum_model(fixture(name).parent), optimum_model(tmp_path, use_io_binding=binding)
    assert after.use_io_binding == binding
    for prompts, options in ((PROMPTS[:1], {}), (PROMPTS[:1], {"num_beams": 3}), (PROMPTS, {})):
        expected = optimum_tokens(before, prompts, 12, min_new_tokens=12, **options)
        assert optimum_tokens(after, prompts, 12, min_new_tokens=12, **options) == expected


def test_the_workaround_for_a_head_size_that_optimum_gets_wrong(tmp_path):
    (warning,) = gqa_fuser.fuse(fixture("optimum-qwen3").parent, tmp_path).report.warnings
    assert "`model.embed_size_per_head = 32`" in warning
    for folder in (fixture("optimum-qwen3").parent, tmp_path):
        with pytest.raises(Exception, match="past_key_values"):
            optimum_tokens(optimum_model(folder), PROMPTS, 1)
    model = optimum_model(tmp_path)
    model.embed_size_per_head = 32
    assert optimum_tokens(model, PROMPTS, 6) == [plain_tokens(fixture("optimum-qwen3"), each, 6) for each in PROMPTS]
