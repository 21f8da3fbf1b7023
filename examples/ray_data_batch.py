"""A Ray Data job that fills whatever room interactive traffic leaves, and loses no row.

    python examples/ray_data_batch.py questions.jsonl answers/

Each input line is `{"question": "..."}`. Run it beside `serve run configs/app.yaml`, whose `batch`
objective has a priority below 0 and `ttl: none`. Such calls wait for room instead of being
rejected, and make way when a higher band needs it, so the job needs no retries and no rate limit.
"""

import argparse

import ray
from ray import serve


def answer(batch, model, max_tokens):
    """Send a batch's questions to Sluice all at once, and return it with an `answer` column."""
    sluice = serve.get_app_handle("sluice")
    calls = [
        sluice.chat.remote(
            {
                "model": model,
                "messages": [{"role": "user", "content": str(question)}],
                "max_tokens": max_tokens,
            },
            tenant="ray-data",
            objective="batch",
        )
        for question in batch["question"]
    ]
    return batch | {"answer": [call.result()["choices"][0]["message"]["content"] for call in calls]}


def main():
    flags = argparse.ArgumentParser(description="Answer every question in a JSON Lines file.")
    flags.add_argument("questions", help="a file, or a folder of them")
    flags.add_argument("answers", help="the folder to write to")
    flags.add_argument("--model", default="chat")
    flags.add_argument("--max-tokens", type=int, default=64)
    flags.add_argument("--address", default="auto", help="the address of the Ray cluster")
    options = flags.parse_args()

    ray.init(address=options.address)
    arguments = {"model": options.model, "max_tokens": options.max_tokens}
    rows = ray.data.read_json(options.questions, lines=True)
    rows.map_batches(answer, batch_size=64, fn_kwargs=arguments).write_json(options.answers)


if __name__ == "__main__":
    main()
