"""How a front end reaches the flow core: by a direct call, or over a gateway's socket."""
