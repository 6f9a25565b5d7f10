"""Lets NDIF 0.1.2 serve from a CPU, offline, with every job sandboxed. Imported only by the server."""

import json
import subprocess
from pathlib import Path
from unittest import mock

import ray
from forks import Fork
from ndif.services.ray.deployments.controller import controller
from ndif.services.ray.deployments.controller.cluster import evaluator
from ndif.services.ray.deployments.modeling import base
from ndif.services.ray.sandbox import host
from ndif.services.ray.sandbox import model as sandbox
from nnsight.modeling.huggingface import HuggingFaceModel

DEFAULTS = "default_dtype", "default_execution_timeout_seconds"  # which `Server.ensure` may override


def fork_sandbox(argv, env, **_streams):
    """NDIF's own command, `python -m …`, in a fresh process for each job as ever, but with its imports done."""
    return Fork(Path.home() / "sandboxes", argv[2:], env)


host.subprocess = mock.Mock(Popen=fork_sandbox, TimeoutExpired=subprocess.TimeoutExpired)


class WithoutCuda(base.BaseModelDeployment):
    CACHEABLE = False

    def load_from_disk(self):
        self.gpu_mem_bytes_by_id = {}
        options = {"dispatch": True, "device": "cpu", "dtype": self.dtype_name, **self.kwargs}
        loaded = HuggingFaceModel.from_model_key(self.model_key, **options)
        loaded._module.requires_grad_(False)
        return loaded

    def cleanup(self):
        with mock.patch("torch.cuda.synchronize"):
            super().cleanup()


@ray.remote(num_cpus=0)
class Model(sandbox.SandboxModelDeployment, WithoutCuda):
    async def run(self, request):
        request.trusted = False  # with no key database, NDIF would trust every job
        await super().run(request)


def measure_offline(key, dtype, trust_remote_code):
    """NDIF asks the hub for a model's size. A weightless copy gives the same."""
    skeleton = HuggingFaceModel.from_model_key(key)
    count = skeleton._module.num_parameters()
    return evaluator.CacheEntry(
        4 * count, count, skeleton._module.config, skeleton.revision, dtype, trust_remote_code, None
    )


@ray.remote(num_cpus=1, resources={"head": 1})
class Controller(controller._ControllerActor):
    def _deploy(self, deployments):
        sizes = self.cluster.evaluator

        def entry(key, *settings):
            if key not in sizes.cache:
                sizes.cache[key] = measure_offline(key, *settings)
            return sizes.cache[key]

        sizes._entry = entry
        self.at_start = getattr(self, "at_start", None) or {name: getattr(self, name) for name in DEFAULTS}
        vars(self).update(self.at_start | json.loads((Path.home() / "defaults.json").read_text()))
        return super()._deploy(deployments)
