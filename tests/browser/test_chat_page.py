"""The example's page, used as a person would."""

import numpy as np
import pytest
from browser_runs import in_python, with_float_activations

pytestmark = pytest.mark.hub


def say(page, text):
    page.get_by_label("Message").fill(text)  # waits until the field is enabled
    page.get_by_role("button", name="Send").click()
    page.locator("fieldset:enabled").wait_for()
    assert page.get_by_role("status").inner_text().startswith("Answered in ")
    return page.locator(".assistant").last.text_content()


def test_a_chat_has_the_answers_of_onnxruntime(open_page, smollm2):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2.path)
    graph = with_float_activations(smollm2.graph("q4"))
    page, messages = open_page(smollm2), []
    for text in ("What is the capital of France?", "And of <b>Italy</b>?"):
        answer = say(page, text)
        assert page.locator(".user").last.text_content() == text
        messages.append({"role": "user", "content": text})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        expected = in_python(graph, np.array([ids]), len(tokenizer.encode(answer)) + 1).answer
        assert tokenizer.decode(expected) == answer + tokenizer.eos_token
        messages.append({"role": "assistant", "content": answer})
    assert "Paris" in messages[1]["content"]


def test_a_mode_that_the_bundle_lacks_is_named(open_page, smollm2):
    page = open_page(smollm2, "?dtype=bnb4")
    status = page.get_by_role("status").filter(has_text="Cannot load")
    assert "model_bnb4.onnx" in status.inner_text()
    assert page.get_by_label("Message").is_disabled()
