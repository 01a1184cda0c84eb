"""The kernels on cards other than Hopper: compiled for them without a GPU, and their code paths run on any GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.engine import assert_bfloat16_is_as_close_as_transformers, four_layers_of_the_8b
from tests.support.paths import ROOT

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may have
WORKLOADS = ["moe", "attention", "mla", "mamba", "dense_layers", "transfers"]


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


@pytest.mark.long
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_fits_the_card_and_uses_only_what_the_card_has(capability, workload):
    kernels = compiled(capability, "bfloat16,float32,fp8", workload)
    assert kernels
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, kernel
        assert capability >= 90 or not (kernel["has_descriptors"] or kernel["uses_pdl"]), kernel


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["sm80"], indirect=True)
def test_a_model_is_as_close_to_float32_on_the_pre_hopper_path(card, tmp_path):
    assert_bfloat16_is_as_close_as_transformers(four_layers_of_the_8b("llama", tmp_path), tmp_path)
