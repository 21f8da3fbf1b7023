"""One engine process, and the actor that holds its GPUs and supervises it."""
