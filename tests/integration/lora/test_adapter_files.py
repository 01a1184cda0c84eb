"""What is refused of an adapter's files and flags."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.checkpoint.lora import check_lora_flags, find_adapter, read_adapter
from kvrelay.engine.layers.lora import LoRABackend
from kvrelay.protocol.errors import CheckpointError, OperatorError
from kvrelay.settings import NodeSettings
from tests.support.adapters import PROJECTIONS, random_adapter
from tests.support.engine import load
from tests.support.models import change_config

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FACTOR = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"


@pytest.fixture(scope="module")
def read(world):
    bank = next(
        each.bank for each in load(world.folder, max_loras=1)[0].metadata_builders if isinstance(each, LoRABackend)
    )

    def read(folder):
        bank.check(saved := read_adapter(folder, bank.shapes, 16))
        return saved.digest

    return read


@pytest.fixture
def folder(world, tmp_path):
    return shutil.copytree(world.folder / "all", tmp_path / "it")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"rank_pattern": {"up_proj": 17}}, "rank 17 for .*up_proj, and --max-lora-rank is 16"),
    ],
)
def test_what_peft_can_save_and_we_cannot_run_is_named(world, read, config, complaint, tmp_path):
    random_adapter(world.models[""], tmp_path, **config)
    with pytest.raises(CheckpointError, match=complaint):
        read(tmp_path)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"of_next_year": 3}, "of_next_year"),
        ({"r": 5}, r"shape \(4, 96\), but .* \(5, 96\)"),
        ({"target_modules": ["q_proj"]}, "down_proj, which its config does not target"),
        ({"exclude_modules": ".*v_proj"}, "v_proj, which its config does not target"),
        ({"target_modules": ["down_proj", "mlp"], "layers_to_transform": 1}, "layers.0.* does not target"),
        ({"alpha_pattern": {"(": 1}}, "pattern"),
        ({"lora_alpha": 1e60}, "not all finite"),
    ],
)
def test_a_config_that_does_not_fit_is_named(read, folder, fields, complaint):
    change_config(folder, CONFIG, **fields)
    with pytest.raises(CheckpointError, match=complaint):
        read(folder)


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [(None, "lacks .*lora_B"), (torch.full((64, 4), torch.nan), "not all finite"), (torch.ones(64, 4).int(), "I32")],
)
def test_a_tensor_that_does_not_fit_is_named(read, folder, tensor, complaint):
    tensors = load_file(folder / WEIGHTS) | {FACTOR.format("B"): tensor}
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / WEIGHTS)
    with pytest.raises(CheckpointError, match=complaint):
        read(folder)


@pytest.mark.parametrize("end", [0, 5, 300, -1])
def test_a_torn_file_is_named(read, folder, end):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:end])
    with pytest.raises(CheckpointError, match=f"cannot read {WEIGHTS}"):
        read(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "more",
    [{"enable_lora": None, "merge_weights": True}, {"fan_in_fan_out": True}, {"lorap_emb_lr": 1e-6}],
    ids=["peft 0.2", "copied from GPT-2's", "ms-swift"],
)
def test_a_config_from_an_older_peft_or_another_trainer_gives_the_same_adapter(world, read, folder, more, encoding):
    fields = {"peft_type": "LORA", "r": 4, "lora_alpha": 16, "bias": "none", "modules_to_save": None}
    (folder / CONFIG).write_text(json.dumps(fields | {"target_modules": PROJECTIONS} | more, indent=2), encoding)
    assert read(folder) == read(world.folder / "all")


def test_a_pickle_is_not_read(read, folder):
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="never read"):
        read(folder)


def test_the_digest_follows_the_values_and_the_scale_and_nothing_else(world, read, folder):
    change_config(folder, CONFIG, lora_dropout=0.5, base_model_name_or_path="elsewhere")
    same = read(folder)
    change_config(folder, CONFIG, lora_alpha=17)
    scaled, tensors = read(folder), {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    tensors[FACTOR.format("A")][0, 0] += 1
    save_file(tensors, folder / WEIGHTS)
    assert same == read(world.folder / "all")
    assert len({same, scaled, read(folder)}) == 3


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"lora": ["./path"]}, "NAME=PATH"),
        ({"lora": ["a:b=./path"]}, "NAME=PATH"),
        ({"lora": ["a=./one", "a=./two"]}, "has that name"),
        ({"lora": ["default=./path"]}, "has that name"),
        ({"lora": ["a=./absent"]}, "--lora a=./absent: it is not a folder"),
        ({"lora": ["a=./one", "b=./two"], "max_loras": 1}, "--max-loras allows 1"),
        ({"max_lora_rank": 8}, "need --lora or --max-loras"),
        ({"max_loras": 1, "lora_root": "./absent"}, "--lora-root"),
    ],
)
def test_a_mistake_in_the_flags_is_named(settings, complaint):
    with pytest.raises(OperatorError, match=complaint):
        check_lora_flags(NodeSettings(**settings))


def test_folders_are_confined(folder, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "out").symlink_to(folder)
    assert find_adapter("it", str(tmp_path)) == find_adapter(str(folder), str(tmp_path)) == folder
    for path in ("out", "../it", str(folder)):
        with pytest.raises(OperatorError, match="not within"):
            find_adapter(path, str(root))
    with pytest.raises(OperatorError, match="needs nodes that have --lora-root"):
        find_adapter(str(folder), hub_only=True)
