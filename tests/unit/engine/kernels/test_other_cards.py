"""The kernels on cards other than Hopper: compiled for them without a GPU, and their code paths run on any GPU."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest

from tests.support.engine import assert_bfloat16_is_as_close_as_transformers, four_layers_of_the_8b
from tests.support.group_weights import FORMATS
from tests.support.paths import ROOT

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may have
WORKLOADS = [
    "moe",
    "attention",
    "verification",
    "device_tokens",
    "mla",
    "sparse_mla",
    "qk_norm_over_all_heads",
    "mamba",
    "delta_net",
    "qwen4",
    "deepseek_v4",
    "dense_layers",
    "transfers",
    "group_batches",
    "group_odd_shapes",
    "group_layers",
    "expert_parallel_groups",
]


def compiled(capabilities, precisions, workloads):
    program = [
        sys.executable,
        "-m",
        "tests.unit.engine.kernels.compile_kernels",
        str(capabilities),
        precisions,
        workloads,
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.run(program, env=environment, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


def test_expert_kernels_load_tiles_in_vectors_before_hopper_and_by_tma_on_it():
    kernels = compiled("80,89,90", "bfloat16", "moe_gemms")
    assert [kernel["target"] for kernel in kernels] == ["sm_80"] * 2 + ["sm_89"] * 2 + ["sm_90a"] * 2
    for kernel in kernels[:4]:
        assert kernel["loads"]["cp.async.cg.shared.global"] >= 30, "these copies take 16 bytes each"
        assert sum(count for load, count in kernel["loads"].items() if load.startswith("ld.")) < 16, kernel
    for kernel in kernels[4:]:
        assert any(load.startswith("cp.async.bulk.tensor") for load in kernel["loads"])


def assert_weights_stay_in_registers(kernel):
    loop = kernel["loop"]
    assert kernel["loads"]["cp.async.cg.shared.global"] >= 8, "these copies take 16 bytes each"
    assert loop["LDGSTS"] >= 4 and loop.get("LDG", 0) <= 4, "only zero points and scales may be loaded one by one"
    assert not loop.keys() & {"STS", "STSM", "SHFL", "STL", "LDL", "I2F"}, loop
    assert ("HGMMA" if kernel["target"] == "sm_90a" else "HMMA") in loop


def test_int4_is_loaded_in_vectors_and_dequantized_in_few_instructions():
    kernels = compiled("80,89,90", "bfloat16", "group_gemms")
    assert [kernel["target"] for kernel in kernels] == ["sm_80", "sm_89", "sm_90a"]
    for kernel in kernels:
        assert_weights_stay_in_registers(kernel)
        assert sum(kernel["loop"].values()) < 4 * 128, "a thread takes 128 weights in each iteration"


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_group_format_is_loaded_in_vectors_and_dequantized_in_registers(capability):
    kernels = compiled(capability, "bfloat16,float16", "group_formats")
    kernels = [each for each in kernels if each["name"] == "_group_gemm_kernel"]
    assert len(kernels) == 2 * (len(FORMATS) - (capability == 90)), "on Hopper, block FP8 takes the Gluon kernel"
    for kernel in kernels:
        assert_weights_stay_in_registers(kernel)


def assert_only_a_whole_warpgroup_releases_a_stage(kernel):
    """One thread arrives at the stage's barrier, so the warps must have met after their MMAs."""
    before_releases = {first for first, second in pairwise(kernel["barriers"]) if second.startswith("mbarrier")}
    assert before_releases and "wgmma.wait_group" not in before_releases


@pytest.mark.long
@pytest.mark.parametrize(("workload", "gemms"), [("group_formats_in_batches", 1), ("long_queues", 2)])
def test_the_gluon_gemms_load_every_format_by_tma_and_dequantize_it_in_registers(workload, gemms):
    kernels = [each for each in compiled(90, "bfloat16", workload) if "hopper" in each["name"]]
    assert len(kernels) == gemms * len(FORMATS)
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KIB[90] * 1024
        assert kernel["loads"]["cp.async.bulk.tensor.2d.shared"] and not kernel["spilled_bytes"]
        assert kernel["loop"]["WAIT_FOR_ALL"] == 1 and not kernel["loop"].keys() & {"STS", "STSM", "I2F"}
        assert kernel["loop"].get("SHFL", 0) <= 4 * ("QGMMA" in kernel["loop"]), "only scales in FP8 change threads"
        assert_only_a_whole_warpgroup_releases_a_stage(kernel)


@pytest.mark.long
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_fits_the_card_and_uses_only_what_the_card_has(capability, workload):
    kernels = compiled(capability, "bfloat16,float32,fp8", workload)
    assert kernels
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, kernel
        assert capability >= 90 or not (kernel["has_descriptors"] or kernel["uses_pdl"]), kernel
        assert (kernel["loop"] or {}).get("WAIT_FOR_ALL", 0) <= 1, f"ptxas has serialized the MMAs of {kernel}"


@pytest.mark.long
def test_the_gluon_prefill_kernel_keeps_its_pipeline_and_releases_a_block_only_after_all_its_warps():
    kernels = [each for each in compiled(90, "bfloat16", "prefill_steps") if "hopper" in each["name"]]
    assert len(kernels) == 7
    kernel = kernels[0]
    assert not kernel["spilled_bytes"]
    assert kernel["loop"]["HGMMA"] == 16 and kernel["loop"]["WAIT_FOR_ALL"] == 1, "ptxas has serialized the MMAs"
    assert_only_a_whole_warpgroup_releases_a_stage(kernel)


@pytest.mark.long
def test_the_gluon_prefill_kernel_keeps_its_pipeline_with_windows_sinks_gates_and_wide_heads():
    kernels = compiled(90, "bfloat16", "prefill_heads")
    assert [kernel["name"] for kernel in kernels] == ["_hopper_prefill_kernel"] * 4
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KIB[90] * 1024
        assert kernel["loop"]["WAIT_FOR_ALL"] == 1 and not kernel["loop"].keys() & {"STL", "LDL"}
        assert_only_a_whole_warpgroup_releases_a_stage(kernel)


@pytest.mark.long
def test_the_gluon_mla_kernel_copies_in_vectors_and_keeps_its_queries_and_outputs_in_registers():
    [kernel] = [each for each in compiled(90, "bfloat16", "mla") if "hopper" in each["name"]]
    assert not kernel["spilled_bytes"]
    assert (kernel["loop"]["HGMMA"], kernel["loop"]["LDGSTS"], kernel["loop"]["WAIT_FOR_ALL"]) == (4, 16, 1)
    assert kernel["barriers"].count("wgmma.wait_group") == 3  # one for each warpgroup


@pytest.mark.long
def test_the_gluon_kernel_of_mla_queries_fits_the_card_without_spilling():
    kernels = compiled(90, "bfloat16,fp8", "mla_queries")
    assert len(kernels) == 8
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KIB[90] * 1024 and not kernel["spilled_bytes"], kernel
        assert_only_a_whole_warpgroup_releases_a_stage(kernel)


@pytest.mark.long
@pytest.mark.parametrize(("precision", "variants"), [("bfloat16", 1), ("fp8", 2)])
def test_warm_up_compiles_every_prefill_attention_kernel_that_a_step_uses(precision, variants):
    kernels = compiled(90, precision, "prefill_steps")
    hashes = [
        each["hash"] for each in kernels if each["name"] in ("_hopper_prefill_kernel", "_prefill_attention_kernel")
    ]
    assert set(hashes) == set(hashes[:2]) and len(set(hashes)) == variants


@pytest.mark.long
def test_verification_loads_the_kv_in_vectors_and_hardly_spills():
    kernels = [each for each in compiled("80,90", "bfloat16", "verification") if "verify" in each["name"]]
    assert len(kernels) == 10
    for kernel in kernels:
        assert kernel["loads"]["cp.async.cg.shared.global"] >= 8 and kernel["spilled_bytes"] <= 64, kernel


@pytest.mark.long
def test_the_delta_net_multiplies_with_wgmma_and_hardly_spills_on_hopper():
    kernels = {kernel["name"]: kernel for kernel in compiled(90, "bfloat16", "delta_net")}
    assert all(kernels[name]["uses_wgmma"] for name in ("_solve_kernel", "_scan_kernel"))
    assert max(kernel["spilled_bytes"] for kernel in kernels.values()) <= 16


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["sm80"], indirect=True)
def test_a_model_is_as_close_to_float32_on_the_pre_hopper_path(card, tmp_path):
    assert_bfloat16_is_as_close_as_transformers(four_layers_of_the_8b("llama", tmp_path), tmp_path)
