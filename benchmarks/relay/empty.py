"""An empty Serve app. Run with a cluster's address, it deploys itself there under `/empty`."""

import sys

import ray
from ray import serve


class Empty:
    """A deployment that answers every request with `ok`."""

    async def __call__(self) -> str:
        return "ok"


app = serve.deployment(Empty, ray_actor_options={"num_cpus": 0}).bind()

if __name__ == "__main__":
    ray.init(address=sys.argv[1])
    serve.run(app, name="empty", route_prefix="/empty")
