"""An empty Serve app."""

from ray import serve


class Empty:
    """A deployment that answers every request with `ok`."""

    async def __call__(self) -> str:
        return "ok"


app = serve.deployment(Empty, ray_actor_options={"num_cpus": 0}).bind()
