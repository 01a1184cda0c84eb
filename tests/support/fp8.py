"""Has a model of `transformers` round to FP8 where a node does, and compute all else in float32."""

import torch
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

FP8 = torch.float8_e4m3fn


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448  # a padding token can give a row of zeros
    return (x / scales).to(FP8).float() * scales


def with_rounded_kv(decoder):
    def attend(module, query, key, value, *more, **options):
        return sdpa_attention_forward(module, query, key.to(FP8).float(), value.to(FP8).float(), *more, **options)

    AttentionInterface.register("rounded_kv", attend)
    decoder.set_attn_implementation("rounded_kv")


class RoundedGemms(TorchFunctionMode):
    """Rounds the weights and the inputs of the GEMMs in a decoder's layers: the experts' too, but not the routers'."""

    def __init__(self, decoder):
        super().__init__()
        weights = (each for name, each in decoder.layers.named_parameters() if "proj" in name)
        self._storages, self.calls = {each.untyped_storage().data_ptr() for each in weights}, 0

    def __torch_function__(self, function, _types, arguments=(), options=None):
        if function is torch.nn.functional.linear and arguments[1].untyped_storage().data_ptr() in self._storages:
            arguments, self.calls = (rounded(arguments[0]), rounded(arguments[1]), *arguments[2:]), self.calls + 1
        return function(*arguments, **options or {})
