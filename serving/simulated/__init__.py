"""The simulated engine: a real HTTP process with vLLM's API and metrics, but no model or GPU.

`python -m serving.simulated` starts it, and so does `engine: simulated` in a config. It answers
with made-up words at the pace of Llama-3.1-8B on an H100. It is not the simulator behind
`sluice simulate`, which starts no process and runs in virtual time: that is `serving.simulation`.

    scheduler  the step model: vLLM's scheduler and its timing, with no I/O and no clock.
               The simulator runs this same model.
    engine     runs the step model in real time, and hands prefills over to other engines
    protocol   request bodies, errors, and the stand-ins for a tokenizer and a model
    replies    reply bodies, whole and streamed
    server     the HTTP routes
    options    the command line
"""
