"""Run the fault, overload, soak, limit and scaling scenarios on a loopback cluster of the smallest real models."""

import argparse
import asyncio
import json
import tempfile

from tests.support import model_sets, scenarios
from tests.support.cluster import Cluster


def print_metrics(name: str, metrics: dict) -> None:
    rounded = {key: round(value, 2) if isinstance(value, float) else value for key, value in metrics.items()}
    print(name, json.dumps(rounded), flush=True)


async def run_faults(directory: str, _: argparse.Namespace) -> None:
    config = model_sets.build_small_real_config()
    for model in config["models"].values():
        components = [model["stand_in"], model["reference"]] if "stand_in" in model else [model]
        for component in components:
            if "model" in component:
                component["replicas"] = 2
    with Cluster(directory, config, workers=1) as cluster:
        print_metrics("faults", await scenarios.kill_replicas_then_node(cluster.wait_until_ready()))


async def run_load(directory: str, options: argparse.Namespace) -> None:
    config = model_sets.build_small_real_config()
    with Cluster(directory, config, key="benchmark") as cluster:
        print_metrics("limits", scenarios.exceed_limits(cluster.wait_until_ready()))
        print_metrics("overload", await scenarios.run_overload(cluster, options.overload_s))


async def run_soak(directory: str, options: argparse.Namespace) -> None:
    with Cluster(directory, model_sets.build_small_real_config(), key="benchmark") as cluster:
        print_metrics("soak", await scenarios.run_soak(cluster.wait_until_ready(), options.soak_s))


async def run_scaling(directory: str, _: argparse.Namespace) -> None:
    embedder = {"kind": "embedder", "model": model_sets.EMBEDDER, "autoscaling": scenarios.AUTOSCALING_CONFIG}
    with Cluster(directory, {"models": {"embedder": embedder}}) as cluster:
        print_metrics("scaling", await scenarios.run_autoscaling(cluster.wait_until_ready(), "embedder"))


def main() -> None:
    parts = {"faults": run_faults, "load": run_load, "soak": run_soak, "scaling": run_scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--overload-s", type=int, default=120)
    parser.add_argument("--soak-s", type=int, default=1200)
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(parts[name](directory, options))


if __name__ == "__main__":
    main()
