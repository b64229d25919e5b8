"""These tests need no Ray. Each runs on the CPU, and again on a GPU where there is one."""

import pytest

from deployments.engine.device import Device
from tests.support.models.gpu import needs_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu])])
def device(request):
    return Device.claim(threads=2, gpus=int(request.param == "cuda"))


@pytest.fixture
def load(device):
    """Yield a coroutine function that loads and warms up a model. Close each model's worker after the test."""
    models = []

    async def load_model(model_class, config, *args):
        model = model_class(config, device, *args)
        models.append(model)
        await model.warm_up()
        return model

    yield load_model
    for model in models:
        model.worker.close()
