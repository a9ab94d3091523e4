"""Without a GPU: every launch names a module that the product compiles, and fits the card."""

import pytest

pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="needs the cuda12 or cuda13 extra")

from cuda_plans import LIMITS, SHARED_BYTES, planned_launches

from strata.kernels.cuda.modules import Target
from strata.model.architectures import ARCHITECTURES, trace_model
from strata.model.gguf.reader import GgufFile
from strata.tools.bench.stand_in import write_stand_in


def check_launches(path):
    program, _ = trace_model(GgufFile(path), LIMITS)
    for architecture, most_shared in SHARED_BYTES.items():
        target = Target(program, architecture, processors=30)
        modules = target.modules()
        for launch in planned_launches(target):
            assert launch.module in modules
            assert min(launch.grid) > 0 and max(launch.grid[1:]) < 1 << 16, launch
            assert 0 < launch.threads <= 1024 and launch.shared_bytes <= most_shared, launch


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architectures_launches_fit_the_card(architecture, tiny_gguf):
    check_launches(tiny_gguf(architecture, "Q8_0"))


@pytest.mark.parametrize("kind", ["qwen3-30b", "flash-next-q2_0", "gemma-4-26b", "glm-5.3-flash"])
def test_launches_of_real_shapes_fit_the_card(kind, tmp_path):
    write_stand_in(path := tmp_path / "model.gguf", kind, layers=4, vocabulary=2048, experts=10)
    check_launches(path)
    path.unlink()
