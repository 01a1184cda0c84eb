"""Sharded saves: written by each rank, and started from in a folder or behind a URL."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from unittest.mock import patch
from uuid import uuid4

import pytest
import torch
from safetensors.torch import load_file
from safetensors.torch import save as safetensors_bytes

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.files import find_model, hash_files, tokenizer_digest
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.checkpoint.sharded_save import MANIFEST, SaveLocation, find_sharded_save
from kvrelay.engine.quantization import FP8, tensors_of
from kvrelay.engine.weights.save_sharded import save_sharded
from kvrelay.protocol.errors import CheckpointError, CommandError
from tests.support.cluster import cluster
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy, random_model, save
from tests.support.staged_nodes import with_stages
from tests.support.weight_pairs import FAMILIES, LoadedEngine, assembled, loaded_weights, old_and_new

SOME = "qwen3-tied", "granite-experts", "deepseek-v3", "vision", "olmoe"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = random_model()
    return model, save(model, tmp_path_factory.mktemp("plain"))


def save_ranks(folder, to, ranks=1, only=None, digest="abc", settings=None, **options):
    shards = [Shard(rank, ranks) for rank in only or range(ranks)]
    all_ranks = [loaded_weights(folder, shard, **settings or {}) for shard in shards]
    for weights, shard in zip(all_ranks, shards, strict=True):
        save_sharded(weights, find_checkpoint(str(folder)), shard, str(to), digest, **options)
    return all_ranks


def raw_bytes(weights):
    pieces = [(name, part, piece) for name in weights.shapes for part, piece in weights.raw_pieces(name)]
    return [
        (name, part, [x.flatten().view(torch.uint8).numpy().tobytes() for x in tensors_of(piece)])
        for name, part, piece in pieces
    ]


@pytest.mark.parametrize("family", [x if x in SOME else pytest.param(x, marks=pytest.mark.long) for x in FAMILIES])
def test_written_weights_answer_alike_after_a_start_from_their_save_or_a_load_of_it(family, tmp_path):
    _, new = old_and_new(family, tmp_path)
    ours, other = LoadedEngine(tmp_path / "old"), LoadedEngine(tmp_path / "old")
    ours.write(new.state_dict())
    save_sharded(ours.weights, find_checkpoint(str(tmp_path / "old")), Shard(), str(tmp_path / "save"), "abc")
    shutil.rmtree(tmp_path / "old")
    assert LoadedEngine(tmp_path / "save").outputs().equal(ours.outputs())
    other.weights.load_checkpoint(saved := find_checkpoint(str(tmp_path / "save")))
    assert other.outputs().equal(ours.outputs())
    assert saved.digest() == "abc"


@pytest.mark.parametrize("family", ["llama", "granite-experts"])
def test_fp8_stays_bit_for_bit_and_each_rank_opens_only_its_own_small_files(family, tmp_path):
    old_and_new(family, tmp_path)
    options = {"pattern": "{rank}-{part}.safetensors", "max_size": 5000}
    before = save_ranks(tmp_path / "old", tmp_path / "save", 2, settings={"quantization": "fp8"}, **options)
    files = list(tmp_path.glob("save/*/*.safetensors"))
    assert max(file.stat().st_size for file in files) <= 5000
    assert FP8 in {tensor.dtype for file in files for tensor in load_file(file).values()}
    for file in tmp_path.glob("save/*/0-*"):
        file.write_bytes(bytes(file.stat().st_size))
    assert raw_bytes(loaded_weights(tmp_path / "save", Shard(1, 2))) == raw_bytes(before[1])
    with pytest.raises(CheckpointError, match=r"cannot read 0-\d+.safetensors"):
        before[0].check_checkpoint(find_checkpoint(str(tmp_path / "save")))


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 4), (4, 2)])
def test_another_number_of_ranks_gets_the_same_weights(before, after, tmp_path):
    old_and_new("granite-experts", tmp_path)
    save_ranks(tmp_path / "old", tmp_path / "save", before)
    all_ranks = [loaded_weights(tmp_path / "save", Shard(rank, after)) for rank in range(after)]
    for name, tensor in load_file(tmp_path / "old/model.safetensors").items():
        assert assembled(all_ranks, name).equal(tensor), name


def test_fp8_of_several_ranks_is_dequantized_with_each_ones_scales(plain, tmp_path):
    before = save_ranks(plain[1], tmp_path / "save", 2, settings={"quantization": "fp8"})
    after = loaded_weights(tmp_path / "save", Shard(), quantization="none")
    assert all(assembled([after], name).equal(assembled(before, name)) for name in after.shapes)


def test_float32_that_came_from_16_bits_is_saved_in_16_bits(tmp_path):
    save_ranks(save(random_model().bfloat16(), tmp_path / "plain"), tmp_path / "save")
    [file] = tmp_path.glob("save/*/model-rank-0-part-0.safetensors")
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.bfloat16}


@pytest.fixture
def served(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown(), server.server_close()


@pytest.mark.parametrize("scheme", ["file", "memory", "http"])
def test_a_model_and_its_draft_start_from_urls(scheme, plain, tmp_path, served, cache):
    (model, folder), prompt = plain, fresh_prompt(20)
    root = f"memory://{uuid4().hex}" if scheme == "memory" else f"file://{tmp_path}"
    ours = LoadedEngine(folder, draft=folder).weights
    for name, weights in (("model", ours), ("draft", ours.draft)):
        save_sharded(weights, find_checkpoint(str(folder)), Shard(), f"{root}/{name}", name, max_size=300_000)
    root = served if scheme == "http" else root
    texts = find_model(f"{root}/model", weights=False)
    assert tokenizer_digest(texts) == tokenizer_digest(folder)
    assert find_checkpoint(str(texts)) == find_checkpoint(f"{root}/model")  # as `kvrelay up` passes it on
    [answer] = InProcessNodes(f"{root}/model", draft_model=f"{root}/draft/").generate([prompt], 11)
    assert (answer.tokens, answer.spec_stats.accept_rate) == (greedy(model, prompt, 11), 1)
    assert not list(cache.rglob("*.safetensors"))
    with pytest.raises(CheckpointError, match=r"is not a folder|has no kvrelay-save"):
        find_checkpoint(f"{root}/absent")


@pytest.mark.long
def test_a_cluster_starts_from_a_url(plain, tmp_path, served):
    (model, folder), prompt = plain, fresh_prompt(20)
    save_ranks(folder, tmp_path / "save", 2, settings={"device": "cpu"})
    with cluster(f"{served}/save", prefill_tp=2, device="cpu") as client:
        assert client.generate_at_once([prompt], 6) == [greedy(model, prompt, 6)]


def test_a_save_is_not_loaded_until_it_is_whole_and_can_be_made_again(plain, tmp_path):
    to = tmp_path / "save"
    save_ranks(plain[1], to, 2, only=[0], digest="first")
    with pytest.raises(CheckpointError, match="not whole: rank 1 of 2"):
        find_checkpoint(str(to))
    save_ranks(plain[1], to, 2, only=[1], digest="second")
    with pytest.raises(CheckpointError, match="not whole: rank 1 of 2"):
        find_checkpoint(str(to))
    save_ranks(plain[1], to, 2, only=[0], digest="second")
    assert find_checkpoint(str(to)).digest() == "second"
    os.truncate(to / find_sharded_save(to).manifest.folder / "model-rank-1-part-0.safetensors", 1000)
    for attempt in (partial(find_checkpoint, str(to)), partial(save_ranks, plain[1], to, digest="second")):
        with pytest.raises(CheckpointError, match=r"not whole: model-rank-1-part-0.safetensors has 1000 of"):
            attempt()


def test_a_save_that_fails_at_any_file_does_not_load(plain, tmp_path):
    weights, saved, write = loaded_weights(plain[1], Shard()), find_checkpoint(str(plain[1])), SaveLocation.write
    with patch.object(SaveLocation, "write", autospec=True, side_effect=write) as counted:
        save_sharded(weights, saved, Shard(), str(tmp_path / "whole"), "abc", max_size=300_000)
    for done in range(1, counted.call_count):
        writes = iter([write] * done)
        with (
            patch.object(SaveLocation, "write", lambda *given, writes=writes: next(writes)(*given)),
            pytest.raises(StopIteration),
        ):
            save_sharded(weights, saved, Shard(), str(to := tmp_path / str(done)), "abc", max_size=300_000)
        with pytest.raises(CheckpointError):
            find_checkpoint(str(to))
        save_sharded(weights, saved, Shard(), str(to), "abc")
        assert find_checkpoint(str(to)).digest() == "abc"


def test_other_weights_are_never_overwritten(plain, tmp_path):
    [weights] = save_ranks(plain[1], to := tmp_path / "save")
    again = partial(save_sharded, weights, find_checkpoint(str(plain[1])), Shard())
    before = {file: file.read_bytes() for root in (to, plain[1]) for file in root.rglob("*.*")}
    assert again(str(to), "abc") == []
    with pytest.raises(CommandError, match="holds a save of other weights"):
        again(str(to), "other")
    with pytest.raises(CommandError, match="holds another model"):
        again(str(plain[1]), "abc")
    assert before == {file: file.read_bytes() for root in (to, plain[1]) for file in root.rglob("*.*")}


def test_a_save_that_plain_weights_were_put_beside_is_refused(plain, tmp_path):
    save_ranks(plain[1], tmp_path / "save")
    with pytest.raises(CheckpointError, match="has both"):
        find_checkpoint(str(save(plain[0], tmp_path / "save")))


def test_nodes_of_any_size_may_save_to_one_folder_at_once(plain, tmp_path):
    shards, saved = [Shard(), Shard(), Shard(0, 2), Shard(1, 2)], find_checkpoint(str(plain[1]))
    all_ranks = [loaded_weights(plain[1], shard) for shard in shards]
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(
                lambda x, shard: save_sharded(x, saved, shard, str(tmp_path / "save"), "abc"), all_ranks, shards
            )
        )
    assert raw_bytes(loaded_weights(tmp_path / "save", Shard())) == raw_bytes(all_ranks[0])


@pytest.mark.parametrize(
    ("to", "options", "complaint"),
    [
        ("{}/save", {"pattern": "model-{rank}.safetensors"}, "`pattern` must be"),
        ("{}/save", {"pattern": "../{rank}-{part}.safetensors"}, "`pattern` must be"),
        ("{}/save", {"pattern": "{rank}{part}.safetensors"}, "apart"),
        ("{}/save", {"max_size": 0}, "`max_size` must be at least"),
        ("nowhere://save", {}, "Protocol not known"),
        ("simplecache::file://{}/save", {}, "chain"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(to, options, complaint, plain, tmp_path):
    with pytest.raises((CommandError, CheckpointError), match=complaint):
        save_ranks(plain[1], to.format(tmp_path), **options)
    assert not (tmp_path / "save").exists()


@pytest.mark.parametrize(
    ("change", "complaint"), [({"format": 3}, "has format 3"), ({"texts": ["../x.json"]}, "texts")]
)
def test_a_manifest_that_cannot_be_followed_is_refused(change, complaint, plain, tmp_path):
    save_ranks(plain[1], to := tmp_path / "save")
    (to / MANIFEST).write_text(json.dumps(json.loads((to / MANIFEST).read_text()) | change))
    with pytest.raises(CheckpointError, match=complaint):
        find_checkpoint(str(to))


def test_plain_files_are_hashed_once_until_they_change(tmp_path):
    saved = find_checkpoint(str(save(random_model(), tmp_path)))
    with patch("kvrelay.checkpoint.saved_model.hash_files", side_effect=hash_files) as hashed:
        assert saved.digest() == saved.digest() == (first := hash_files(saved.files))
        assert hashed.call_count == 1
        save(random_model(seed=1), tmp_path)
        assert first != saved.digest() != find_checkpoint(str(tmp_path), weights=False).digest()


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", ["a bit", "a file of another save"])
@pytest.mark.parametrize("settings", [{}, {"quantization": "fp8"}], ids=["plain", "fp8"])
def test_a_damaged_save_is_refused_at_a_start_in_an_update_and_as_a_destination(plain, tmp_path, damage, settings):
    [weights] = save_ranks(plain[1], tmp_path / "save", settings=settings)
    [file] = tmp_path.glob("save/ranks-*/*.safetensors")
    if damage == "a bit":
        flip_a_bit(file)
    else:
        save_ranks(plain[1], tmp_path / "other", digest="xyz", settings=settings)
        shutil.copy(*tmp_path.glob("other/ranks-*/*.safetensors"), file)
    for use in (
        lambda: loaded_weights(tmp_path / "save", Shard(), **settings),
        lambda: weights.check_checkpoint_values(find_checkpoint(str(tmp_path / "save"))),
        lambda: save_ranks(plain[1], tmp_path / "save", settings=settings),
    ):
        with pytest.raises(CheckpointError, match=f"is damaged: .* in {file.name}"):
            use()


def test_a_save_without_checksums_still_opens(plain, tmp_path):
    with patch("kvrelay.engine.weights.save_sharded.save", lambda tensors, _checksums: safetensors_bytes(tensors)):
        [weights] = save_ranks(plain[1], tmp_path)
    assert raw_bytes(loaded_weights(tmp_path, Shard())) == raw_bytes(weights)


def test_the_halves_of_two_interrupted_saves_in_different_layouts_are_not_taken_for_a_whole(plain, tmp_path):
    _, folder = plain
    with with_stages(prefill=2, decode=1):
        last_stage = InProcessNodes(folder).prefill.rank.models.weights
    save_sharded(last_stage, find_checkpoint(str(folder)), Shard(0, 2), str(tmp_path), "abc")
    save_ranks(folder, tmp_path, ranks=2, only=[1])
    with pytest.raises(CheckpointError, match="not whole: rank 1 of 2 is missing"):
        find_sharded_save(tmp_path)
