"""Tools, and models whose markers are tokens, for the tests of chat."""

from tokenizers import AddedToken, Tokenizer

from chaos.live.models import VOCAB
from kvrelay.bench.shapes import write_tokenizer

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Of a city", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]

# It shows all that it is given.
TEMPLATE = (
    "{# <tool_call> #}{% if tools %}{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}: {{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ cue }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def write_marked_tokenizer(folder, special=()):
    """As in the real ones, Qwen's markers are added tokens and the others special. The last token is the EOS."""
    added = [AddedToken(text, special=False) for text in ("<tool_call>", "</tool_call>", "<think>", "</think>")]
    added += [AddedToken(text, special=True) for text in (*special, "[TOOL_CALLS]", "<|python_tag|>", "<pad>", "<eos>")]
    write_tokenizer(VOCAB - len(added), folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer
