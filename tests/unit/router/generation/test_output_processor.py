"""How the answer to a structural tag is shown."""

import pytest

from kvrelay.protocol.messages import SequenceUpdate
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.router.generation.options import GenerationInput, SamplingOptions
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.tokenizer import Tokenizer
from tests.support.chat import write_marked_tokenizer
from tests.support.models import EOS, random_model, save

TAG = {"structures": [{"begin": "[TOOL_CALLS]", "schema": {}, "end": ";"}], "triggers": ["[TOOL_CALLS]"]}


@pytest.mark.parametrize("keeps_stop", [False, True])
def test_the_special_tokens_of_a_tag_show_by_default_and_the_eos_token_does_not(tmp_path, keeps_stop):
    words = write_marked_tokenizer(save(random_model(), tmp_path))
    tokenizer, options = Tokenizer(tmp_path), SamplingOptions(structural_tag=TAG, no_stop_trim=keeps_stop)
    ask = GenerationInput("a", options, 9, options.grammar(tokenizer.template.markers))
    choice = Choice(0, ask, [64], SamplingParams(9, stop_ids=frozenset([EOS])), None, tokenizer)
    assert choice.accept(SequenceUpdate(1, [*words.encode("[TOOL_CALLS]1;").ids, EOS], 0, "stop")) == "[TOOL_CALLS]1;"
