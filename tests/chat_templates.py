"""Small model-written templates, one in each family's format, and tokenizers for them.

FORERUN_CHAT_TEMPLATES may name a directory of published *.jinja templates to test as well.
"""

import functools
import os
import re
from pathlib import Path

import model_factories

from forerun.chat.tokenizer import Tokenizer

END_OF_TURN = ("</s>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<|return|>", "<turn|>")
END_OF_TURN += ("<end_of_turn>", "<|tool_response>", "<｜end▁of▁sentence｜>")  # noqa: RUF001
_SPECIAL_TOKEN = re.compile(r"<\|[^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\|tool_call_(?:start|end)\|>")
_TAGS = ["think", "tool_call", "arg_key", "arg_value", "function_calls"]
_TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}</s>{% endif %}"
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_VALUE = "{{ v if v is string else v | tojson }}"


def create_template(calls="", header=_TOOLS, reasoning="", footer="", body="{{ m.content }}"):
    return (
        f"{header}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:{reasoning}{body}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}</s>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant:{footer}{{% endif %}}"
    )


def repeat_for_calls(text, separator=""):
    return (
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{text}"
        f"{{% if not loop.last %}}{{{{ {separator!r} }}}}{{% endif %}}{{% endfor %}}"
    )


def repeat_for_arguments(text, separator=""):
    return (
        f"{{% for k, v in f.arguments | items %}}{text}"
        f"{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


def raise_if(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


_ALTERNATION = raise_if("m.role != ['user', 'assistant'][loop.index0 % 2]")
_GEMMA_VALUE = (
    "{% macro value(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, v in x | dictsort %}{{ k }}:{{ value(v) }}{{ '' if loop.last else ',' }}{% endfor %}"
    "}{% elif x is sequence %}[{% for v in x %}{{ value(v) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
_HARMONY_MESSAGE = (
    "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|start|>assistant<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json"
    "<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endif %}"
)
TEMPLATES = {
    "no_tools": create_template(header=""),
    "alternating_roles": create_template(header="", body=_ALTERNATION + "{{ m.content }}"),
    "hermes": create_template(
        repeat_for_calls("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n"),
        reasoning=_THINK,
        footer="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "calls_omitted": create_template(
        header="Use <think> and <tool_call>." + _TOOLS,
        body="{{ m.content if m.role != 'system' or loop.first }}",
    ),
    "granite": create_template(header="Start with <|tool_call|>." + _TOOLS),
    "phi": create_template(
        header="", body="{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
    ),
    "llama": create_template(
        raise_if("m.tool_calls | length > 1")
        + repeat_for_calls('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        body="{{ '<|start_header_id|>ipython' if m.role == 'tool' }}"
        "{{ m.content if not m.tool_calls }}",
    ),
    "mistral_list": create_template(
        "[TOOL_CALLS]["
        + repeat_for_calls(
            raise_if("c.id | length != 9") + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', ", "
        )
        + "]"
    ),
    "ministral": create_template(
        repeat_for_calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        header="Use [THINK] and [/THINK]." + _TOOLS,
    ),
    "xml": create_template(
        repeat_for_calls(
            "<tool_call>\n<function={{ f.name }}>\n"
            + repeat_for_arguments("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        reasoning="{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n"
        "{% endif %}",
        footer="<think>\n",
    ),
    "glm": create_template(
        repeat_for_calls(
            "<tool_call>{{ f.name }}\n"
            + repeat_for_arguments(
                f"<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{_VALUE}</arg_value>\n"
            )
            + "</tool_call>"
        ),
        reasoning="{{ '\\n' }}" + _THINK,
    ),
    "gemma4": create_template(
        repeat_for_calls("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        header=_GEMMA_VALUE + _TOOLS,
        reasoning="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
    ),
    "lfm2": create_template(
        "<|tool_call_start|>["
        + repeat_for_calls(
            "{{ f.name }}(" + repeat_for_arguments("{{ k }}={{ '%r' % (v,) }}", ", ") + ")", ", "
        )
        + "]<|tool_call_end|>"
    ),
    "olmo3": create_template(
        "<function_calls>"
        + repeat_for_calls(
            "{{ f.name }}(" + repeat_for_arguments("{{ k }}={{ v | tojson }}", ", ") + ")", "\n"
        )
        + "</function_calls>"
    ),
    "harmony": _TOOLS + "{% for m in messages %}" + _HARMONY_MESSAGE + "{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}",
}
OWN_TEMPLATE_NAMES = list(TEMPLATES)
if directory := os.environ.get("FORERUN_CHAT_TEMPLATES"):
    TEMPLATES |= {path.stem: path.read_text() for path in sorted(Path(directory).glob("*.jinja"))}


@functools.cache
def create_tokenizer(name, has_special_tags=False):
    """A byte tokenizer. Markers such as <think> are special tokens or else ordinary text."""
    hf_tokenizer = model_factories.create_byte_tokenizer()
    hf_tokenizer.chat_template = TEMPLATES[name]
    tokens = {*_SPECIAL_TOKEN.findall(TEMPLATES[name]), *END_OF_TURN, "<|constrain|>"}
    if has_special_tags:
        tokens |= {f"<{slash}{tag}>" for tag in _TAGS for slash in ("", "/")}
    hf_tokenizer.add_tokens(sorted(tokens), special_tokens=True)
    return Tokenizer(name, hf_tokenizer)
