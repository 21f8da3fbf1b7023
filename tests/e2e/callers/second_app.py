"""Another Serve application, which asks Sluice through its handle."""

import json
import sys

import ray
from ray import serve

BODY = {"model": "chat", "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 6}


@serve.deployment(ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1)
class Asker:
    async def __call__(self):
        sluice = serve.get_app_handle("sluice")
        whole = await sluice.chat.remote(BODY, tenant="second-app")
        chunks = [chunk async for chunk in sluice.options(stream=True).stream_chat.remote(BODY)]
        return {"whole": whole, "chunks": chunks}


ray.init(address=sys.argv[1], log_to_driver=False)
print(json.dumps(serve.run(Asker.bind(), name="second", route_prefix=None).remote().result()))
serve.delete("second")
