import pytest
import torch
from torch import nn

from helpers import profiled
from neuronscope.runtime.hardware.error_band import KindOfWork, mixed_band
from zoo import write_config


def test_a_band_is_the_mean_of_its_kinds_and_all_of_the_time_that_is_not_covered():
    kinds = {"common": KindOfWork(band=0.2, largest_share=0.5), "rare": KindOfWork(band=0.1, largest_share=0.01)}
    shares = {"common": 0.92, "rare": 0.05, "new": 0.03}

    assert mixed_band(shares, kinds) == pytest.approx(0.92 * 0.2 + 0.02 * 0.1 + (0.05 - 0.02) + 0.03)


def record_of(model, x, **options):
    return profiled(model, x, **options).record


class Loop(nn.Module):
    def forward(self, x):
        state = x
        for _ in range(64):
            state = torch.tanh(state @ x)
        return state


@pytest.mark.parametrize(
    ("model", "shape", "options", "reason"),
    [
        (nn.LSTM(256, 256), (64, 1, 256), {}, "recurrent layers"),
        (nn.Conv2d(256, 256, 7, groups=256), (1, 256, 32, 32), {}, "depthwise"),
        (nn.Linear(2048, 2048), (8, 2048), {"quantize": "int4"}, "int4 weights"),
        (nn.Linear(4096, 4096), (64, 4096), {"auto_cast": "matmult", "auto_cast_type": "fp8_e4m3"}, "fp8_e4m3 matmuls"),
        (Loop(), (128, 128), {}, "Python loops"),
        (lambda x: torch.renorm(x, 2, 0, 1), (8, 8), {}, "unmodelled"),
        (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), (1, 8), {"pp": 2}, "pipeline"),
        (nn.Linear(8, 8), (1, 8), {"instance": "trn2.48xlarge"}, "1 architecture"),
        (nn.Linear(8, 8), (1, 8), {"instance": "trn3.gen1-ultraserver"}, "nothing was measured"),
    ],
)
def test_work_that_no_measurement_covers_has_no_band_and_says_why(model, shape, options, reason):
    record = record_of(model, torch.ones(shape), **options)

    assert record.error_band is None
    assert reason in record.error_band_basis


def test_an_fp32_kernel_has_a_band():
    assert 0 < record_of(nn.Linear(2048, 2048), torch.ones(512, 2048)).error_band < 0.35


@pytest.mark.parametrize("tp", [1, 2, 8, 32])
@pytest.mark.parametrize("shape", ["--phase decode --context 8192 --batch 32", "--phase prefill --seq 8192"])
def test_a_dense_language_model_has_a_band_on_1_to_32_cores(cli, tmp_path, tp, shape):
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    folder = write_config(tmp_path / "llama", "llama", max_position_embeddings=8192, **sizes)
    options = f"{shape} --tp {tp} --dtype bf16 --instance trn1.32xlarge --no-advice --json".split()

    assert 0 < cli("run", folder, *options).json()["summary"]["error_band"] < 0.35
