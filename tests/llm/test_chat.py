"""The assistant's turns, under templates that each have one habit of published ones."""

from pathlib import Path

import pytest

from hpcddp.errors import UsageError
from hpcddp.workloads.llm import Llm
from hpcddp.workloads.llm.chat import ChatTemplate
from hpcddp.workloads.llm.records import BadRecord, parse_record
from tests.llm.tiny import TEMPLATE, chat, make_tokenizer, records_of, save_model, texts_of, write_lines

# Each answer also occurs in a question or a header, and one holds an end token.
TALK = chat("assistant", "assistant ", "no<|end|>no", "no<|end|>no")
HEADER = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
ANSWER = "{% if m.role == 'assistant' %}"


def turns(body, rest=HEADER):
    return "{% for m in messages %}" + body + "{% endfor %}" + rest


def learned(template, record=TALK):
    text, spans = ChatTemplate(make_tokenizer(template)).spans(parse_record(record))
    return [text[start:stop] for start, stop in spans]


HABITS = {
    "plain": (TEMPLATE, ["assistant <|end|>", "no<|end|>no<|end|>"]),
    "trims": (
        turns("<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>"),
        ["assistant<|end|>", "no<|end|>no<|end|>"],
    ),
    "ends the text": (
        TEMPLATE + "{% if not add_generation_prompt %}</s>{% endif %}",
        ["assistant <|end|>", "no<|end|>no<|end|>"],
    ),
    "ends the last turn differently": (
        "<|start|>system\nhi<|end|>"
        + turns("<|start|>{{ m.role }}\n{{ m.content }}{{ '</s>' if loop.last and m.role != 'user' else '<|end|>' }}"),
        ["assistant <|end|>", "no<|end|>no</s>"],
    ),
    "has two end tokens": (
        turns("<|start|>{{ m.role }}\n{{ m.content }}<|end|></s>"),
        ["assistant <|end|></s>", "no<|end|>no<|end|></s>"],
    ),
    "thinks in the last turn": (
        turns("<|start|>{{ m.role }}\n" + ANSWER + "{{ '(hm)' if loop.last }}{% endif %}{{ m.content }}<|end|>"),
        ["assistant <|end|>", "(hm)no<|end|>no<|end|>"],
    ),
    "moves its system prompt": (
        turns(
            ANSWER + "{{ m.content }} </s>{% else %}[{{ 'Be kind.' if loop.revindex < 3 }}{{ m.content }}]{% endif %}"
        ),
        ["assistant  </s>", "no<|end|>no </s>"],
    ),
    "has no header to generate from": (
        turns("{{ m.role }}: {{ m.content }}</s>\n", ""),
        ["assistant </s>", "no<|end|>no</s>"],
    ),
    "has no end token": (turns("<|start|>{{ m.role }}\n{{ m.content }}"), ["assistant ", "no<|end|>no"]),
}


@pytest.mark.parametrize("habit", HABITS)
def test_the_assistant_s_turns_are_found(habit):
    template, expected = HABITS[habit]
    assert learned(template) == expected


def test_a_tool_call_is_learned_and_its_reply_is_not():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    question, answer = chat("sum?", "3")["messages"]
    record = {"messages": [question, call, {"role": "tool", "content": "3"}, answer]}
    body = (
        "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}()<|call|>{% else %}{{ m.content }}<|end|>{% endif %}"
    )
    assert learned(turns("<|start|>{{ m.role }}\n" + body), record) == ["add()<|call|>", "3<|end|>"]
    with pytest.raises(BadRecord, match="does not write all of message 2"):
        learned(TEMPLATE, record)


def test_a_template_s_own_marks_give_the_same_tokens(base):
    own = "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
    Path("marked.jinja").write_text(turns("<|start|>{{ m.role }}\n" + ANSWER + own))
    workload = Llm(base, write_lines([TALK]), chat_template="marked.jinja")
    marked = workload.tokenizer.apply_chat_template(TALK["messages"], return_assistant_tokens_mask=True)
    trained = [token for token, mark in zip(marked["input_ids"], marked["assistant_masks"]) if mark]
    assert records_of(workload.dataset()) == [(marked["input_ids"], trained)]


def test_a_missing_or_failing_template_gets_the_fix():
    folder, data = save_model("model", template=None), write_lines([{"text": "a"}, TALK])
    with pytest.raises(UsageError, match="line 2: .*has no chat template.*--chat-template"):
        Llm(folder, data).dataset()
    Path("strict.jinja").write_text("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(UsageError, match="line 2: .*roles must alternate"):
        Llm(folder, data, chat_template="strict.jinja").dataset()


def test_smollm2_s_own_template():
    record = chat("Où est Paris ?", "En France. 🇫🇷", "Sure?", " Yes.")
    workload = Llm("HuggingFaceTB/SmolLM2-135M-Instruct", write_lines([record]), from_scratch=True)
    workload.prepare()
    assert texts_of(workload)[0][1] == "En France. 🇫🇷<|im_end|> Yes.<|im_end|>"
    expected = workload.tokenizer.apply_chat_template(record["messages"], return_dict=True)["input_ids"]
    assert records_of(workload.dataset())[0][0] == expected
